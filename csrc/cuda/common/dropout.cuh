// The dropout mask of one thread of a row group: bit 8p + i is set if element i of pack p is kept.
#pragma once

#include "cuda/common/bits.cuh"
#include "params/dropout.h"

namespace torch_ext::cuda {

__device__ __forceinline__ ByteThreshold threshold_of(const Dropout& dropout, uint64_t seed,
                                                      uint64_t row, uint64_t draw_index) {
  // Dithering moves the threshold by one at most, so `is_low` is the same for every draw.
  return {dropout.threshold(seed, row, draw_index), dropout.rate < 1U << (Dropout::kRateBits - 1)};
}

// Returns the mask of kPacks packs that start at the columns col, col + step, and so on.
//
// A Philox draw serves 16 columns: one pack of an even lane and one of the next lane. So each of
// the two lanes makes every other draw, and they swap halves. The whole warp must call this.
template <int kPacks>
__device__ __forceinline__ uint32_t draw_packs(const Dropout& dropout, int64_t own_row,
                                               uint64_t col, uint32_t step) {
  static_assert(Dropout::kColsPerDraw == 2 * kPack);
  const uint64_t seed = *dropout.seed, row = dropout.first_row + own_row;
  const uint32_t half = col / kPack % 2;
  uint32_t bits = 0;
#pragma unroll
  for (int pack = 0; pack < kPacks; pack += 2) {
    const uint64_t draw_index = (col + (pack + half) * step) / Dropout::kColsPerDraw;
    const auto [a, b, c, d] = philox::generate(seed, row, draw_index).words;
    const ByteThreshold threshold = threshold_of(dropout, seed, row, draw_index);
    bits |= threshold.reached_by<2>({{a, b}, {c, d}}) << pack * kPack;
  }
  return trade_bits<1, kPack>(bits);
}

// A thread's mask, with the scale of the elements that it keeps.
struct Kept {
  static constexpr uint32_t kAll = ~0U;

  uint32_t bits;
  double scale;

  // One pack's mask as bytes: 1 if kept, or else 0.
  __device__ __forceinline__ Pack<uint8_t> flags(int pack) const {
    const auto spread = [&](int first) { return (bits >> first & 0xF) * 0x00204081 & 0x01010101; };
    return {{spread(pack * kPack), spread(pack * kPack + 4)}};
  }

  // One pack's multipliers: common * scale if kept, or else common * 0, which propagates a NaN.
  template <class W>
  __device__ __forceinline__ Values<W> factors(int pack, W common) const {
    const W kept = common * static_cast<W>(scale), dropped = common * 0;
    return generate([&](int i) { return bits & 1U << (pack * kPack + i) ? kept : dropped; });
  }
};

}  // namespace torch_ext::cuda
