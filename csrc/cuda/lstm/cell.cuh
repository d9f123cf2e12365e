// One time step of one hidden unit, forward and backward, for cell.cu and persistent.cu.
#pragma once

#include "cuda/common/check.cuh"
#include "cuda/common/math.cuh"
#include "params/lstm_cell.h"

namespace torch_ext::cuda {

// Gates whose element `gate` is make(gate).
template <class Make>
__device__ __forceinline__ auto for_gates(Make make) {
  return Gates<decltype(make(0))>{make(0), make(1), make(2), make(3)};
}

template <class W>
struct CellResults {
  Gates<W> gates;  // activated
  W cell, hidden;
};

template <class W>
__device__ __forceinline__ CellResults<W> cell_forward(const Gates<W>& preactivations,
                                                       W cell_before) {
  const Gates<W> gates = for_gates([&](int gate) {
    return gate == kCandidate ? precise_tanh(preactivations[gate])
                              : Sigmoid(preactivations[gate]).value;
  });
  const W cell = next_cell(gates, cell_before);
  return {.gates = gates, .cell = cell, .hidden = gates[kOutputGate] * precise_tanh(cell)};
}

template <class W>
__device__ __forceinline__ CellGradients<W> cell_backward(const Gates<W>& gates, W cell_before,
                                                          W grad_hidden, W grad_cell) {
  const W tanh_cell = precise_tanh(next_cell(gates, cell_before));
  return cell_gradients(gates, cell_before, tanh_cell, grad_hidden, grad_cell);
}

__device__ __forceinline__ void check_length(int64_t length, int64_t steps) {
  TORCH_EXT_DEVICE_CHECK(length >= 0 && length <= steps,
                         "lstm: lengths must be between 0 and the number of steps");
}

}  // namespace torch_ext::cuda
