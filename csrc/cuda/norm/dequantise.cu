// Dequantisation: out = (decode(code) - offset) * scale.
//
// A block first decodes all 256 codes into a table in shared memory. Each thread then looks up one
// pack of 8 elements.
#include "cuda/common/elementwise.cuh"
#include "params/quantise.h"

namespace torch_ext::cuda {

template <class T>
__global__ void dequantise(const __grid_constant__ Dequantise params) {
  using W = opmath_t<T>;
  __shared__ float value_of[256];
  static_assert(kElementwiseThreads == 256);
  value_of[threadIdx.x] = decode(params.format, threadIdx.x);
  __syncthreads();

  const PackPosition at(params);
  if (at.row >= params.rows) return;

  const Pack<uint8_t> codes = at.load<uint8_t>(params.codes);
  Values<W> scales;
  if (params.scales && params.scales.col_stride != 0) {
    scales = at.load<W>(params.scales).values();
  } else {
    const W scale = params.scales ? *params.scales.row<const W>(at.row) : params.scale.get<W>();
    scales = generate([&](int) { return scale; });
  }
  const W offset = params.offset.get<W>();
  const auto values = generate([&](int i) { return value_of[codes[i]] - offset; });
  at.store<T>(params.out, params.divide ? generate([&](int i) { return values[i] * scales[i]; })
                                        : generate([&](int i) { return values[i] / scales[i]; }));
}

template <>
Status launch(const Dequantise& params, Stream stream) {
  return dispatch(params.out.dtype,
                  [&]<class T> { launch_elementwise(dequantise<T>, params, stream); });
}

}  // namespace torch_ext::cuda
