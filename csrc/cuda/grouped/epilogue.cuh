// The epilogue of the grouped GEMM: a warp's accumulator, its bias, and how it reaches memory.
//
// Each element has one writer, so even an atomic addition gives the same bits in every run.
#pragma once

#include "cuda/grouped/work_tile.cuh"

namespace torch_ext::cuda::grouped {

constexpr int kFragmentRows = 16;

// 16 x 32 elements of C in shared memory, through which a warp turns its fragments into whole rows.
// Swizzled as a Tile is.
class alignas(1024) EpilogueBuffer {
 public:
  static constexpr int kCols = 32;

  __device__ __forceinline__ float& at(int row, int col) { return rows_[row][col ^ row % 8 * 4]; }

  // From four groups of an accumulator. Odd rows store them in another order, which avoids bank
  // conflicts with the even rows.
  __device__ __forceinline__ void fill(const float (*groups)[4]) {
    const bool is_odd = fragment_row(0) % 2 != 0;
#pragma unroll
    for (int group = 0; group < kCols / 8; ++group) {
      const float *own = groups[group], *other = groups[group ^ 2];
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        reinterpret_cast<float2&>(at(fragment_row(i), fragment_col(group ^ is_odd * 2, 0))) = {
            is_odd ? other[i] : own[i], is_odd ? other[i + 1] : own[i + 1]};
      }
    }
  }

 private:
  float rows_[kFragmentRows][kCols];
};

// A warp's part of a work tile: fragments of 16 rows, kFragmentStride rows apart. The WorkTile that
// each function takes starts at the warp's first element.
template <class T, GroupedForm kForm, int kFragments, int kFragmentStride, int kCols>
struct WarpAccumulator {
  Accumulator<kCols> fragments[kFragments];

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (auto& fragment : fragments)
      for_each_element(fragment, [](float& value, int, int) { value = 0; });
  }

  // Adds the bias, if there is one. Trailing tokens get none.
  __device__ __forceinline__ void add_bias(const GroupedGemm& p, const WorkTile& tile) {
    if (kForm == GroupedForm::Reduce || !p.bias || tile.group == p.problem.groups) return;
    const auto* bias =
        static_cast<const uint16_t*>(p.bias) + int64_t{tile.group} * p.problem.n + tile.col;
    // Each lane loads one column in 32 and shuffles spread them, as registers are too few for more.
    float held[kCols / kWarp];
#pragma unroll
    for (int i = 0, col = lane(); i < kCols / kWarp; ++i, col += kWarp) {
      held[i] = col < tile.cols ? Pack<T>{bias[col]}[0] : 0;
    }
#pragma unroll
    for (int group = 0; group < kCols / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float value = __shfl_sync(~0U, held[group / 4], fragment_col(group % 4, i));
#pragma unroll
        for (auto& fragment : fragments)
          fragment[group][i] += value, fragment[group][i + 2] += value;
      }
    }
  }

  // Writes C, or adds to it, without TMA.
  __device__ __forceinline__ void store(const GroupedGemm& p, const WorkTile& tile,
                                        EpilogueBuffer& buffer) const {
    const bool is_fp32 = kForm == GroupedForm::Reduce && p.c_is_fp32;
    if (p.c_is_aligned && !is_fp32) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        const WorkTile part = tile.from(f * kFragmentStride, 0);
        store_rows(fragments[f], start_of<T>(p, part), p.c.row_stride, part.rows, part.cols);
      }
      return;
    }
    if (!is_fp32) {
      store_by_columns<uint16_t>(p, tile, buffer, [](uint16_t* target, float value) {
        *target = narrow_pair<T>(value, 0);
      });
    } else if (p.problem.adds) {
      store_by_columns<float>(p, tile, buffer,
                              [](float* target, float value) { atomicAdd(target, value); });
    } else {
      store_by_columns<float>(p, tile, buffer, [](float* target, float value) { *target = value; });
    }
  }

  // Calls body(part, groups) for each part that fills an epilogue buffer and lies within C.
  template <class Body>
  __device__ __forceinline__ void for_each_sub_tile(const WorkTile& tile, Body body) const {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
#pragma unroll
      for (int col = 0; col < kCols; col += EpilogueBuffer::kCols) {
        const WorkTile part = tile.from(f * kFragmentStride, col);
        if (part.rows > 0 && part.cols > 0) body(part, fragments[f] + col / 8);
      }
    }
  }

 private:
  template <class Element>
  __device__ __forceinline__ static Element* start_of(const GroupedGemm& p, const WorkTile& tile) {
    return static_cast<Element*>(p.c.data) + tile.group * p.c.group_stride +
           tile.row * p.c.row_stride + tile.col * p.c.col_stride;
  }

  // Calls put(target, value), a lane to a column, so that accesses coalesce at any alignment.
  template <class Element, class Put>
  __device__ __forceinline__ void store_by_columns(const GroupedGemm& p, const WorkTile& tile,
                                                   EpilogueBuffer& buffer, Put put) const {
    const int64_t stride = p.c.row_stride;
    Element* const first = start_of<Element>(p, tile) + lane() * p.c.col_stride;
    for_each_sub_tile(tile, [&](const WorkTile& part, const auto* groups) {
      __syncwarp();
      buffer.fill(groups);
      __syncwarp();
      if (lane() >= part.cols) return;
      Element* target =
          first + (part.row - tile.row) * stride + (part.col - tile.col) * p.c.col_stride;
      if (part.rows < kFragmentRows) {
#pragma unroll 1
        for (int row = 0; row < part.rows; ++row, target += stride)
          put(target, buffer.at(row, lane()));
        return;
      }
      float column[kFragmentRows];
#pragma unroll
      for (int row = 0; row < kFragmentRows; ++row) column[row] = buffer.at(row, lane());
#pragma unroll
      for (int row = 0; row < kFragmentRows; ++row, target += stride) put(target, column[row]);
    });
  }
};

}  // namespace torch_ext::cuda::grouped
