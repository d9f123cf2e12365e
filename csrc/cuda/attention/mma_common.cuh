// What both passes on mma.sync share: a warp's GEMM, and copying a sequence's rows into a tile.
#pragma once

#include "cuda/attention/tiles.cuh"
#include "cuda/common/tile.cuh"

namespace torch_ext::cuda::attention {

// acc += A B over kK, for kFragments of 16 rows, which share each load of B. B is the tile `b` from
// (first_n, first_k) on. load_a(registers, fragment, slice) gives a fragment's 16 x 16 slice of A.
template <class T, int kK, Major kMajorB, int kFragments, int kGroups, class TileB, class LoadA>
__device__ __forceinline__ void warp_gemm(float (&acc)[kFragments][kGroups][4], LoadA load_a,
                                          const TileB& b, int first_n = 0, int first_k = 0) {
#pragma unroll
  for (int slice = 0; slice < kK / 16; ++slice) {
    uint32_t a_words[kFragments][4], b_words[4];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) load_a(a_words[f], f, slice);
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
      b.template load_b<kMajorB>(b_words, first_n + 8 * group, first_k + 16 * slice);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        ptx::mma<T>(acc[f][group], a_words[f], b_words[0], b_words[1]);
        ptx::mma<T>(acc[f][group + 1], a_words[f], b_words[2], b_words[3]);
      }
    }
  }
}

// The two kinds of `load_a`: a tile from row `m` of A on, and an earlier GEMM's rounded result.
template <Major kMajor = Major::K, class TileA>
__device__ __forceinline__ auto from_shared(const TileA& tile, int m) {
  return [&tile, m](uint32_t(&a)[4], int f, int slice) {
    tile.template load_a<kMajor>(a, m + 16 * f, 16 * slice);
  };
}

template <int kFragments, int kSlices>
__device__ __forceinline__ auto from_registers(const uint32_t (&operand)[kFragments][kSlices][4]) {
  return [&operand](uint32_t(&a)[4], int f, int slice) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = operand[f][slice][i];
  };
}

// The CTA starts copying a head's rows from `row` on, with zeros past the end of their sequence.
template <int kThreads, class T, int kRows, int kHeadDim>
__device__ __forceinline__ void copy_rows(Tile<T, kRows, kHeadDim>& tile, const HeadTensor& source,
                                          const Sequence<int>& sequence, Head head, int row) {
  tile.template copy_async<kThreads>(head.row<T>(source, sequence, row), source.row_stride,
                                     sequence.length - row, source.head_dim);
}

// The same for K and V.
template <int kThreads, class KeyTile>
__device__ __forceinline__ void copy_keys(KeyTile& key, KeyTile& value,
                                          const AttentionProblem& problem, Head key_head, int row) {
  copy_rows<kThreads>(key, problem.key, key_head.item.keys, key_head, row);
  copy_rows<kThreads>(value, problem.value, key_head.item.keys, key_head, row);
}

}  // namespace torch_ext::cuda::attention
