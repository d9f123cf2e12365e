// How the blocks of a grouped product share out the tiles of its result, and hold its operands.
#pragma once

#include <algorithm>

#include "cuda/common/tensor_core_launch.cuh"
#include "cuda/common/tile.cuh"
#include "params/grouped.h"

#ifndef TORCH_EXT_TUNE_GROUPED_MATMUL_STRIPS_AT_ONCE
#define TORCH_EXT_TUNE_GROUPED_MATMUL_STRIPS_AT_ONCE 16  // sweep: 1 8
#endif

namespace torch_ext::cuda::grouped {

// The depth that one turn of a main loop multiplies.
constexpr int kStep = 64;

// An operand is transposed, as Tile means it, if depth runs down its rows.
template <GroupedForm kForm>
constexpr bool kTransposesLeft = kForm == GroupedForm::Reduce;

template <GroupedForm kForm>
constexpr bool kTransposesRight = kForm != GroupedForm::MultiplyTransposed;

template <class T, int kWidth, bool kTransposed>
using OperandTile = std::conditional_t<kTransposed, Tile<T, kStep, kWidth>, Tile<T, kWidth, kStep>>;

// One step's operands for a tile of `kCols` columns.
template <class T, GroupedForm kForm, int kCols>
struct Stage {
  OperandTile<T, Strip::kMaxRows, kTransposesLeft<kForm>> left;
  OperandTile<T, kCols, kTransposesRight<kForm>> right;
};

// A tile of the result. One that has no rows says that none are left.
struct Job : Strip {
  int col, cols;

  __device__ explicit operator bool() const { return rows > 0; }

  // What lies below and to the right of an element.
  __device__ Job from(int first_row, int first_col) const {
    return {{group, row + first_row, rows - first_row, depth_begin, depth},
            col + first_col,
            cols - first_col};
  }
};

// Tiles go down a few strips before they go across, so that those in progress at one time form a
// square, and find each other's operands in L2.
template <int kCols>
__device__ __forceinline__ Job job_at(const GroupedWork& work, uint32_t index) {
  constexpr uint32_t kStripsAtOnce = TORCH_EXT_TUNE_GROUPED_MATMUL_STRIPS_AT_ONCE;
  const uint32_t strips = work.counters->strips, across = (work.cols + kCols - 1U) / kCols;
  if (index >= strips * across) return {};
  const uint32_t top = index / across / kStripsAtOnce * kStripsAtOnce;
  const uint32_t height = min(strips - top, kStripsAtOnce), rest = index - top * across;
  const int col = rest / height * kCols;
  return {work.strips[top + rest % height], col, min(work.cols - col, kCols)};
}

template <int kCols>
__device__ __forceinline__ Job first_job(const GroupedWork& work) {
  return job_at<kCols>(work, blockIdx.x);
}

// By one thread of a block. Whichever block is free takes the next tile, since their depths differ.
template <int kCols>
__device__ __forceinline__ Job take_job(const GroupedWork& work) {
  return job_at<kCols>(work, gridDim.x + atomicAdd(&work.counters->tiles_taken, 1));
}

// Blocks that stay until the tiles run out.
inline int64_t persistent_blocks(const GroupedProduct& p, int tile_cols, int per_multiprocessor) {
  return std::min<int64_t>(p.work.max_strips() * ceil_div(p.work.cols, tile_cols),
                           p.multiprocessors * per_multiprocessor);
}

// Returns start.operator()<T, kForm>().
template <class Start>
Status dispatch_product(const GroupedProduct& p, Start start) {
  return dispatch_16_bit(p.dtype, [&]<class T>() {
    using enum GroupedForm;
    if (p.work.form == Reduce) return start.template operator()<T, Reduce>();
    return p.work.form == Multiply ? start.template operator()<T, Multiply>()
                                   : start.template operator()<T, MultiplyTransposed>();
  });
}

}  // namespace torch_ext::cuda::grouped
