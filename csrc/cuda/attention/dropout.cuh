// The dropout decisions for a warp's fragment of 16 by 64 scores.
//
// Those take 64 Philox draws of 16 columns, so each lane makes two and packs their 32 decisions
// into a word, where the one from byte b of the n-th Philox word is bit 8b + n. The lanes then
// trade bits until each has those of its own elements.
#pragma once

#include "cuda/attention/tiles.cuh"
#include "cuda/common/dropout.cuh"

namespace torch_ext::cuda::attention {

class FragmentDropout {
 public:
  __device__ explicit FragmentDropout(const Dropout& dropout)
      : dropout_(dropout), seed_(dropout.seed != nullptr ? __ldg(dropout.seed) : 0) {}

  __device__ explicit operator bool() const { return dropout_.seed != nullptr; }

  // Forward: 16 queries, of which the first is row `position` of all scores, by 64 keys from `key`.
  // A warp calls this together.
  __device__ __forceinline__ uint32_t draw(int64_t position, uint32_t key) const {
    const int own_lane = ptx::fresh_lane();
    const int64_t row = position + (own_lane / 4 + own_lane % 2 * 8);
    const uint32_t draw_index = key / Dropout::kColsPerDraw + (own_lane & 2);
    const uint32_t drawn = append(append(0, row, draw_index), row, draw_index + 1);
    return trade_bits<2, 1>(trade_bits<1, 16>(drawn));
  }

  // Zeroes what is dropped from the 64 columns at `first_group`.
  template <int kGroups>
  __device__ __forceinline__ static void apply(float (&values)[kGroups][4], int first_group,
                                               uint32_t drawn) {
    // In the order of the bits, since one instruction turns a byte into predicates.
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      if ((drawn & 1U << bit) == 0) values[first_group + bit % 2 * 4 + bit % 8 / 2][bit / 8] = 0;
    }
  }

  // Backward: 16 keys by 64 queries. Each byte of the result serves 16 of those.
  __device__ __forceinline__ uint32_t draw_transposed(int64_t position, uint32_t key) const {
    const int own_lane = ptx::fresh_lane();
    const int64_t row = position + fragment_col(own_lane / 4 % 4 * 2 + own_lane / 16, 0, own_lane);
    const uint32_t draw_index = key / Dropout::kColsPerDraw;
    const uint32_t drawn = append(append(0, row, draw_index), row + 1, draw_index);
    return trade_bits<16, 1>(trade_bits<8, 16>(trade_bits<4, 8>(drawn)));
  }

  __device__ static bool keeps_transposed(uint32_t drawn, int group, int i) {
    return (drawn & 1U << (group / 2 * 8 + group % 2 + i % 2 * 4 + i / 2 * 2)) != 0;
  }

 private:
  __device__ __forceinline__ uint32_t append(uint32_t decisions, int64_t row,
                                             uint32_t draw_index) const {
    const ByteThreshold threshold = threshold_of(dropout_, seed_, row, draw_index);
    for (const uint32_t bytes : philox::generate(seed_, row, draw_index).words) {
      decisions = ptx::select_bits(kTopBits, threshold.reached_by(bytes), decisions >> 1);
    }
    return decisions;
  }

  const Dropout& dropout_;
  uint64_t seed_;
};

}  // namespace torch_ext::cuda::attention
