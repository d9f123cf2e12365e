// Loading a norm's gamma or beta: one row, of T or its opmath type, which stays in cache.
#pragma once

#include "cuda/common/row.cuh"

namespace torch_ext::cuda {

// Host code passes the weights dense and aligned. Absent weights read as `if_absent`.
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
