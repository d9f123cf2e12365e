// One LSTM layer's whole loop over time, in 16-bit types.
//
// A tensor "of rows" has steps * batch of them, time first. Tensors are dense, and of the call's
// type, unless they say otherwise.
#pragma once

#include "params/lstm_plan.h"

namespace torch_ext {

// The kernels count rows, four to a row of gates, and the bytes of a row stride in 32 bits.
constexpr int64_t kMostPersistentRows = (1 << 29) - 1, kLargestPersistentStride = 1 << 30;

// Strides count elements.
template <class Void>
struct Strided {
  Void* data;
  int64_t row_stride, col_stride;
};

struct PersistentForward {
  static constexpr LstmPass kPass = LstmPass::Forward;

  Strided<const void> weight_hh;  // [4 * units, units]; each row is dense
  const void *bias_ih, *bias_hh;  // both or neither; [4 * units]
  void* hidden;                   // [batch, units]; the first state coming in, the last going out
  float* cell;                    // likewise
  float* gates;                   // rows of 4 * units; x W_ih^T coming in; not read in the padding
  Strided<void> output;           // rows of units; zero in the padding
  // Both or neither; rows of units, zero in the padding. With them, `gates` leave activated.
  float* cell_before;
  void* hidden_before;
};

struct PersistentBackward {
  static constexpr LstmPass kPass = LstmPass::Backward;

  Strided<const void> weight_hh;
  const float *gates, *cell_before;  // as forward left them
  Strided<const void> grad_output;   // rows of units; not read in the padding
  float *grad_hidden, *grad_cell;    // of the last state coming in, of the first going out
  void* grad_gates;                  // rows of 4 * units; before activation; zero in the padding
};

template <class Direction>
struct PersistentLstm {
  Dtype dtype;
  int steps, batch, units, direction_count;
  const int64_t* lengths;  // optional; [batch]
  const int64_t* order;    // optional; [batch]; the sequences, as they are cut into slices
  LstmPlan plan;
  void* workspace;          // plan.workspace_bytes(), aligned to 16
  Direction directions[2];  // the second reads each sequence from its end
};

namespace cuda {

// Asks the current device what plan_lstm needs to know. Returns a cudaError_t.
int describe_device(Dtype dtype, const LstmShape& shape, LstmDevice& device);

}  // namespace cuda
}  // namespace torch_ext
