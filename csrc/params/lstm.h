// The LSTM cell: one step of one direction. A row is a sequence, and a column a hidden unit.
#pragma once

#include "params/rows.h"

namespace torch_ext {

// The gates lie side by side in a row of 4 * cols, in this order.
enum LstmGate { kInputGate, kForgetGate, kCandidate, kOutputGate, kLstmGates };

struct LstmStep {
  int64_t time, steps;
  const int64_t* lengths;  // optional; [rows]

  TORCH_EXT_HOST_DEVICE bool is_padding(int64_t row) const {
    return lengths != nullptr && time >= lengths[row];
  }
};

// The states are updated in place, and stand still in the padding.
struct LstmCellForward {
  int64_t rows, cols;
  LstmStep step;
  Rows gates;      // opmath; comes in before bias and activation, and leaves after them
  ConstRows bias;  // optional; one row of gates, opmath
  Rows cell;       // opmath
  Rows hidden;     // optional
  Rows output;     // zero in the padding
  // Optional copies of the states as they came in, for backward. They and the gates are zero in the
  // padding.
  Rows cell_before, hidden_before;
};

struct LstmCellBackward {
  int64_t rows, cols;
  LstmStep step;
  ConstRows gates, cell_before;  // as forward left them
  ConstRows grad_output;         // optional; not read in the padding
  // These two are opmath, and stand still in the padding.
  Rows grad_hidden;  // added to grad_output, then cleared for the next GEMM to add into
  Rows grad_cell;    // of the new cell coming in, of `cell_before` going out
  Rows grad_gates;   // before activation; zero in the padding
};

}  // namespace torch_ext
