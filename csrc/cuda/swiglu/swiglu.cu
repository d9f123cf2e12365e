// SwiGLU: out = input * silu(gate), with silu(g) = g * sigmoid(g).
//
// Each thread takes one pack of 8 elements. Forward reads two tensors and writes one. Backward
// recomputes the sigmoid, and so reads three and writes two.
#include "params/swiglu.h"

#include "cuda/common/elementwise.cuh"
#include "cuda/common/math.cuh"

namespace torch_ext::cuda {

template <class T>
__global__ void swiglu_forward(const __grid_constant__ SwigluForward params) {
  const PackPosition at(params);
  if (at.row >= params.rows) return;

  const Pack<T> input = at.load<T>(params.input);
  const Pack<T> gate = at.load<T>(params.gate);
  at.store<T>(params.out,
              generate([&](int i) { return input[i] * (gate[i] * Sigmoid(gate[i]).value); }));
}

template <class T>
__global__ void swiglu_backward(const __grid_constant__ SwigluBackward params) {
  const PackPosition at(params);
  if (at.row >= params.rows) return;

  const Pack<T> grad_out = at.load<T>(params.grad_out);
  const Pack<T> input = at.load<T>(params.input);
  const Pack<T> gate = at.load<T>(params.gate);

  // `input` is multiplied in last, so that no intermediate overflows unless the result does.
  Values<opmath_t<T>> grad_input, grad_gate;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const Sigmoid sigmoid(gate[i]);
    const auto silu = gate[i] * sigmoid.value;
    grad_input[i] = grad_out[i] * silu;
    grad_gate[i] = grad_out[i] * (sigmoid.value + silu * sigmoid.complement) * input[i];
  }
  at.store<T>(params.grad_input, grad_input);
  at.store<T>(params.grad_gate, grad_gate);
}

template <>
Status launch(const SwigluForward& params, Stream stream) {
  return dispatch(params.out.dtype,
                  [&]<class T> { launch_elementwise(swiglu_forward<T>, params, stream); });
}

template <>
Status launch(const SwigluBackward& params, Stream stream) {
  return dispatch(params.input.dtype,
                  [&]<class T> { launch_elementwise(swiglu_backward<T>, params, stream); });
}

}  // namespace torch_ext::cuda
