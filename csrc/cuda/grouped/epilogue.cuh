// A warp's share of a tile of a grouped product: its sums, and how they reach memory.
//
// Each element has one writer, so even an atomic addition gives the same bits in every run.
#pragma once

#include "cuda/grouped/work_tile.cuh"

namespace torch_ext::cuda::grouped {

constexpr int kBandRows = 16;

// 16 x 32 sums in shared memory, on their way from fragments to whole rows. Swizzled as a Tile is.
class alignas(1024) Slab {
 public:
  static constexpr int kCols = 32;

  __device__ __forceinline__ float& at(int row, int col) { return rows_[row][col ^ row % 8 * 4]; }

  // From four groups of an accumulator. Odd rows take them in another order, or they would meet
  // the even rows in the same banks.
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
  float rows_[kBandRows][kCols];
};

// Bands of 16 rows, `kBandStride` rows apart. A `Job` here starts at the warp's first element.
template <class T, GroupedForm kForm, int kBands, int kBandStride, int kCols>
struct Sums {
  Accumulator<kCols> bands[kBands];

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (auto& band : bands) for_each_element(band, [](float& sum, int, int) { sum = 0; });
  }

  // If there is one. Trailing tokens get none.
  __device__ __forceinline__ void add_bias(const GroupedProduct& p, const Job& job) {
    if (kForm == GroupedForm::Reduce || !p.bias || job.group == p.work.groups) return;
    const auto* bias =
        static_cast<const uint16_t*>(p.bias) + int64_t{job.group} * p.work.cols + job.col;
    // A column to a lane, and then shuffles: there are no registers for a load of each.
    float held[kCols / kWarp];
#pragma unroll
    for (int i = 0, col = lane(); i < kCols / kWarp; ++i, col += kWarp) {
      held[i] = col < job.cols ? Pack<T>{bias[col]}[0] : 0;
    }
#pragma unroll
    for (int group = 0; group < kCols / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float value = __shfl_sync(~0U, held[group / 4], fragment_col(group % 4, i));
#pragma unroll
        for (auto& band : bands) band[group][i] += value, band[group][i + 2] += value;
      }
    }
  }

  // Writes or adds without TMA.
  __device__ __forceinline__ void write(const GroupedProduct& p, const Job& job, Slab& slab) const {
    const bool is_fp32 = kForm == GroupedForm::Reduce && p.result_is_fp32;
    if (p.result_is_aligned && !is_fp32) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const Job part = job.from(band * kBandStride, 0);
        store_rows(bands[band], start_of<T>(p, part), p.result.row_stride, part.rows, part.cols);
      }
      return;
    }
    if (!is_fp32) {
      drain<uint16_t>(p, job, slab,
                      [](uint16_t* target, float sum) { *target = narrow_pair<T>(sum, 0); });
    } else if (p.work.adds) {
      drain<float>(p, job, slab, [](float* target, float sum) { atomicAdd(target, sum); });
    } else {
      drain<float>(p, job, slab, [](float* target, float sum) { *target = sum; });
    }
  }

  // Calls body(part, groups) for each slab's worth that exists.
  template <class Body>
  __device__ __forceinline__ void for_each_slab(const Job& job, Body body) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int col = 0; col < kCols; col += Slab::kCols) {
        const Job part = job.from(band * kBandStride, col);
        if (part.rows > 0 && part.cols > 0) body(part, bands[band] + col / 8);
      }
    }
  }

 private:
  template <class Element>
  __device__ __forceinline__ static Element* start_of(const GroupedProduct& p, const Job& job) {
    return static_cast<Element*>(p.result.data) + job.group * p.result.group_stride +
           job.row * p.result.row_stride + job.col * p.result.col_stride;
  }

  // A lane for each column, so that the warp's accesses are neighbours at any alignment.
  template <class Element, class Put>
  __device__ __forceinline__ void drain(const GroupedProduct& p, const Job& job, Slab& slab,
                                        Put put) const {
    const int64_t stride = p.result.row_stride;
    Element* const first = start_of<Element>(p, job) + lane() * p.result.col_stride;
    for_each_slab(job, [&](const Job& part, const auto* groups) {
      __syncwarp();
      slab.fill(groups);
      __syncwarp();
      if (lane() >= part.cols) return;
      Element* target =
          first + (part.row - job.row) * stride + (part.col - job.col) * p.result.col_stride;
      if (part.rows < kBandRows) {
#pragma unroll 1
        for (int row = 0; row < part.rows; ++row, target += stride)
          put(target, slab.at(row, lane()));
        return;
      }
      float column[kBandRows];
#pragma unroll
      for (int row = 0; row < kBandRows; ++row) column[row] = slab.at(row, lane());
#pragma unroll
      for (int row = 0; row < kBandRows; ++row, target += stride) put(target, column[row]);
    });
  }
};

}  // namespace torch_ext::cuda::grouped
