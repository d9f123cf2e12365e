// The dropout decisions of a thread in a row group. Element i of pack p is kept if bit 8p + i is
// set.
#pragma once

#include "cuda/common/bits.cuh"
#include "params/dropout.h"

namespace torch_ext::cuda {

__device__ __forceinline__ ByteThreshold threshold_of(const Dropout& dropout, uint64_t seed,
                                                      uint64_t row, uint64_t draw_index) {
  // Dithering moves it by one at most, so whether it is low is worked out once for all draws.
  return {dropout.threshold(seed, row, draw_index), dropout.rate < 1U << (Dropout::kRateBits - 1)};
}

// Draws for kPacks packs, `step` columns apart from `col` on.
//
// A draw serves two packs, one of an even lane and one of the next, so each of the two draws half
// of their draws. The whole warp must call this.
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

struct Kept {
  static constexpr uint32_t kAll = ~0U;

  uint32_t bits;
  double scale;

  // A byte for each element.
  __device__ __forceinline__ Pack<uint8_t> flags(int pack) const {
    const auto spread = [&](int first) { return (bits >> first & 0xF) * 0x00204081 & 0x01010101; };
    return {{spread(pack * kPack), spread(pack * kPack + 4)}};
  }

  // What each element is multiplied by, times `common`, whose NaN also reaches what is dropped.
  template <class W>
  __device__ __forceinline__ Values<W> factors(int pack, W common) const {
    const W kept = common * static_cast<W>(scale), dropped = common * 0;
    return generate([&](int i) { return bits & 1U << (pack * kPack + i) ? kept : dropped; });
  }
};

}  // namespace torch_ext::cuda
