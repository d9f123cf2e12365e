// The loop over time of one LSTM layer. Everything that can be done for all steps at once is done
// outside it. Tensors of rows are laid out by LstmBatch.
#pragma once

#include "ops/lstm/batch.h"

namespace torch_ext {

// What forward keeps of one direction, as dense rows. Without a backward pass, only the gates
// exist.
struct LstmHistory {
  Tensor gates;          // opmath, 4 * hidden; x W_ih^T coming in, and activated going out
  Tensor cell_before;    // opmath
  Tensor hidden_before;  // these two are zero in the padding
  Tensor unprojected;    // with a projection only
};

// A layer has one or two of these; the second runs backward in time.
struct LstmDirection {
  Tensor weight_hh, weight_hr;  // the projection is optional
  Tensor bias_ih, bias_hh;      // both or neither
  LstmHistory history;
  Tensor hidden, cell;  // the state, updated in place; the cell is opmath
  Tensor output;        // rows; zero in the padding
};

struct LstmDirectionGradients {
  Tensor weight_hh, weight_hr;
  LstmHistory history;
  Tensor grad_output;             // rows; not read in the padding
  Tensor grad_hidden, grad_cell;  // opmath; of the last state coming in, of the first going out
  Tensor grad_gates;              // rows; zero in the padding
  Tensor grad_projected;          // likewise; with a projection only
};

void recur(Call& call, const LstmBatch& batch, std::span<const LstmDirection> directions);
void recur_backward(Call& call, const LstmBatch& batch,
                    std::span<const LstmDirectionGradients> directions);

}  // namespace torch_ext
