// The LSTM cell's arithmetic on activated gates, for CUDA's scalars and the CPU's vectors alike.
//
//   c' = f * c + i * g
//   h' = o * tanh(c')
#pragma once

#include "params/lstm.h"

namespace torch_ext {

// One value for each gate, indexed by LstmGate.
template <class W>
struct Gates {
  W values[kLstmGates];

  TORCH_EXT_HOST_DEVICE const W& operator[](int gate) const { return values[gate]; }
};

template <class W>
TORCH_EXT_HOST_DEVICE W next_cell(const Gates<W>& gates, W cell_before) {
  return gates[kForgetGate] * cell_before + gates[kInputGate] * gates[kCandidate];
}

template <class W>
struct CellGradients {
  Gates<W> preactivations;
  W cell_before;
};

// `tanh_cell` is tanh(c'). `grad_hidden` and `grad_cell` are the gradients of h' and c'.
template <class W>
TORCH_EXT_HOST_DEVICE CellGradients<W> cell_gradients(const Gates<W>& gates, W cell_before,
                                                      W tanh_cell, W grad_hidden, W grad_cell) {
  const auto [in, forget, candidate, out] = gates.values;
  const W one(1);
  const W dc = grad_cell + grad_hidden * out * (one - tanh_cell * tanh_cell);
  return {.preactivations = {dc * candidate * in * (one - in),
                             dc * cell_before * forget * (one - forget),
                             dc * in * (one - candidate * candidate),
                             grad_hidden * tanh_cell * out * (one - out)},
          .cell_before = dc * forget};
}

}  // namespace torch_ext
