// One hidden unit's step: c' = f * c + i * g and h' = o * tanh(c'), and its derivative.
#pragma once

#include "cuda/common/check.cuh"
#include "cuda/common/math.cuh"
#include "params/lstm.h"

namespace torch_ext::cuda {

// Indexed by LstmGate.
template <class W>
struct Gates {
  W values[kLstmGates];

  __device__ const W& operator[](int gate) const { return values[gate]; }
};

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
__device__ __forceinline__ CellResults<W> cell_forward(const Gates<W>& sums, W cell_before) {
  const Gates<W> gates = for_gates([&](int gate) {
    return gate == kCandidate ? precise_tanh(sums[gate]) : Sigmoid(sums[gate]).value;
  });
  const W cell = gates[kForgetGate] * cell_before + gates[kInputGate] * gates[kCandidate];
  return {gates, cell, gates[kOutputGate] * precise_tanh(cell)};
}

template <class W>
struct CellGradients {
  Gates<W> sums;  // before activation
  W cell_before;
};

template <class W>
__device__ __forceinline__ CellGradients<W> cell_backward(const Gates<W>& gates, W cell_before,
                                                          W grad_hidden, W grad_cell) {
  const auto [in, forget, candidate, out] = gates.values;
  const W squashed = precise_tanh(forget * cell_before + in * candidate);
  const W dc = grad_cell + grad_hidden * out * (1 - squashed * squashed);
  return {{dc * candidate * in * (1 - in), dc * cell_before * forget * (1 - forget),
           dc * in * (1 - candidate * candidate), grad_hidden * squashed * out * (1 - out)},
          dc * forget};
}

__device__ __forceinline__ void check_length(int64_t length, int64_t steps) {
  TORCH_EXT_DEVICE_CHECK(length >= 0 && length <= steps,
                         "lstm: lengths must be between 0 and the number of steps");
}

}  // namespace torch_ext::cuda
