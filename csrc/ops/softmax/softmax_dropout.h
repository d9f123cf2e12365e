// Masked softmax with dropout over the last dimension, for the op of that name and for attention.
#pragma once

#include <c10/util/SmallVector.h>

#include "ops/common/dropout.h"
#include "params/softmax.h"

namespace torch_ext {

// A mask has the scores' rank, and broadcasts to their shape. One of floats is added to them.
struct Mask {
  Tensor values;
  bool hides = true;  // the truth value that hides

  bool is_additive() const { return values.is_floating_point(); }
};

// A mask must be bool, uint8, fp32 or the call's type, on the call's device.
void check_mask_type(const Call& call, std::string_view name, const Tensor& mask);
void check_mask_sizes(const Call& call, std::string_view name, const Tensor& mask, Sizes scores);

// How scores become probabilities, and then the result. Every backend's parameters come from this.
struct Softmax {
  ScoreModifiers<double, c10::SmallVector<Mask, Logits::kMaxMasks>> modifiers;
  Window<int64_t> window;  // the last two dimensions of the scores are its queries and keys
  DropoutSource dropout;

  // For a block of attention's scores; ScorePositions says what these are.
  int64_t first_row = 0;  // among all the rows that the dropout seed covers
  int64_t skipped_queries = 0, first_key = 0;
  Tensor listed_positions;  // optional; int64, with the three of a RowPosition for each row
};

// Tensors of the scores' shape, but for the statistics. All but `out` are optional.
struct SoftmaxResults {
  Tensor out;
  Tensor stats;  // opmath, [rows, 2]
  Tensor probabilities, keep;
};

void run_softmax_forward(Call& call, const Softmax& softmax, const Tensor& scores,
                         const SoftmaxResults& results);

struct SoftmaxGradients {
  Tensor scores;
  Tensor logits;  // optional; opmath
  Tensor out;     // optional; not a gradient, but the forward result once more
};

// P comes from `saved.probabilities`, or else from the scores. `saved.stats` save a pass over
// the scores, but are valid only for the very bits that forward saw. With opmath scores they are
// optional.
void run_softmax_backward(Call& call, const Softmax& softmax, const Tensor& scores,
                          const SoftmaxResults& saved, const Tensor& grad_out,
                          const SoftmaxGradients& gradients);

}  // namespace torch_ext
