// A norm's gamma or beta: one row, of T or its opmath type, that the cache serves to every row
// group.
#pragma once

#include "cuda/common/row.cuh"

namespace torch_ext::cuda {

// The front file hands weights over dense and aligned, so only a tail goes element by element.
template <class T, bool kAligned>
__device__ __forceinline__ Values<opmath_t<T>> load_weights(const ConstRows& weights, Span span,
                                                            int col, opmath_t<T> if_absent) {
  using W = opmath_t<T>;
  if (!weights) return generate([&](int) { return if_absent; });
  if (sizeof(T) == 2 && weights.dtype != Dtype::Float32) {
    return Row<T, kAligned>(weights.data, span).load(col).values();
  }
  return Row<W, kAligned>(weights.data, span).load(col).values();
}

}  // namespace torch_ext::cuda
