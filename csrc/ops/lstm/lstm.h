// The multi-layer LSTM, time-major.
#pragma once

#include "ops/common/dropout.h"
#include "ops/lstm/recurrence.h"

namespace torch_ext {

// What messages call the arguments.
struct LstmNames {
  const char* weights = "weights";
  const char* lengths = "lengths";
  const char* hidden = "h_0";
  const char* cell = "c_0";
  const char* dropout = "dropout";
};

struct LstmArguments {
  Tensor input;
  Tensor hidden, cell;          // the first state; the cell may be opmath
  std::vector<Tensor> weights;  // in torch.nn.LSTM's order
  Tensor lengths;               // optional
  int64_t layers;
  bool is_bidirectional;
  DropoutSource dropout;  // one use after each layer but the last
  // For callers that give each pass its arguments by hand: the reserve records forward's lengths
  // and dropout rate, and backward refuses any others.
  bool compares_passes = false;
};

struct LstmResults {
  Tensor output, hidden, cell;
  Tensor reserve;  // bytes: what backward needs; empty if it was not asked for
};

struct LstmGradients {
  Tensor input, hidden, cell;
  std::vector<Tensor> weights;
};

class Lstm {
 public:
  // Checks everything but the values of the lengths.
  Lstm(Call& call, LstmArguments arguments, const LstmNames& names);

  LstmResults forward(bool keeps_reserve) const;

  // The seeds of the dropout come from the reserve. `grads` are those of forward's first three
  // results, under the names given.
  LstmGradients backward(const Tensor& reserve, const std::array<Tensor, 3>& grads,
                         const std::array<const char*, 3>& grad_names, bool wants_input_grad) const;

 private:
  struct Weights {
    Tensor ih, hh, bias_ih, bias_hh, hr;
  };
  class Reserve;

  void check_weights();
  Tensor every_length() const;
  void check_same_as_forward(const Reserve& reserve) const;
  Weights weights_of(const std::vector<Tensor>& all, int64_t slot) const;
  Tensor drop(const LstmBatch& batch, const DropoutSource& dropout, const Tensor& rows) const;
  void forward_layer(const LstmBatch& batch, const Reserve& reserve, int64_t layer,
                     const Tensor& input, const Tensor& hidden, const Tensor& cell,
                     const Tensor& output) const;
  Tensor backward_layer(const LstmBatch& batch, const Reserve& reserve, int64_t layer,
                        const Tensor& input, const Tensor& grad_output, const LstmGradients& grads,
                        bool wants_input_grad) const;

  Call& call_;
  LstmArguments arguments_;
  LstmNames names_;
  int64_t directions_;
  bool has_biases_ = false, has_projection_ = false;
  SymInt steps_, batch_size_, units_, outputs_;  // a direction's hidden units, and what it puts out
};

}  // namespace torch_ext
