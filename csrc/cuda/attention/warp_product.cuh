// What the mma.sync kernels share: a warp's product with a tile, and loading a head's rows.
#pragma once

#include "cuda/attention/tiles.cuh"
#include "cuda/common/tile.cuh"

namespace torch_ext::cuda::attention {

// sums += left right, over `kDepth`, for several fragments of rows at once so that they share each
// load of `right`. That starts at (first_k, first_n). load_left(a, fragment, step) gives the left.
template <class T, int kDepth, bool kTransposed, int kFragments, int kGroups, class Right,
          class LoadLeft>
__device__ __forceinline__ void multiply(float (&sums)[kFragments][kGroups][4], LoadLeft load_left,
                                         const Right& right, int first_n = 0, int first_k = 0) {
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    uint32_t a[kFragments][4], b[4];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) load_left(a[f], f, step);
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
      const int n = first_n + 8 * group, k = first_k + 16 * step;
      right.template load_right<kTransposed>(b, kTransposed ? k : n, kTransposed ? n : k);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        ptx::mma<T>(sums[f][group], a[f], b[0], b[1]);
        ptx::mma<T>(sums[f][group + 1], a[f], b[2], b[3]);
      }
    }
  }
}

// Left operands for `multiply`: a tile's rows from `row` on, and an earlier result.
template <class Left>
__device__ __forceinline__ auto from_rows(const Left& tile, int row) {
  return [&tile, row](uint32_t(&a)[4], int f, int step) {
    tile.load_left(a, row + 16 * f, 16 * step);
  };
}

template <int kFragments, int kSteps>
__device__ __forceinline__ auto from_registers(const uint32_t (&operand)[kFragments][kSteps][4]) {
  return [&operand](uint32_t(&a)[4], int f, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = operand[f][step][i];
  };
}

template <int kThreads, class T, int kRows, int kSize>
__device__ __forceinline__ void copy_rows(Tile<T, kRows, kSize>& tile, const Heads& source,
                                          Head head, int row, int length) {
  tile.template copy_async<kThreads>(source.row<T>(head.batch, head.index, row), source.row_stride,
                                     length - row, source.size);
}

}  // namespace torch_ext::cuda::attention
