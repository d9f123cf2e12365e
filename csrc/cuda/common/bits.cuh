// Decisions held as bits: how bytes become bits, and how bits move between lanes.
#pragma once

#include "cuda/common/pack.cuh"
#include "cuda/ptx/logic.cuh"

namespace torch_ext::cuda {

constexpr uint32_t kTopBits = 0x80808080;

// Compares bytes with a number from 0 to 256. A byte reaches it if adding 256 - threshold carries.
// Four are added at once, with their top bits apart so that no carry reaches a neighbour.
class ByteThreshold {
 public:
  // A low threshold is at most 128, and any other at least that.
  __device__ ByteThreshold(uint32_t threshold, bool is_low)
      : top_(is_low ? kTopBits : 0), rest_(((is_low ? 128 : 256) - threshold) * 0x01010101) {}

  // Each byte's answer is its top bit. The others mean nothing.
  __device__ __forceinline__ uint32_t reached_by(uint32_t bytes) const {
    return ptx::majority(bytes, top_, (bytes & ~kTopBits) + rest_);
  }

  // Bit 8p + i answers for byte i of pack p.
  template <int kPacks>
  __device__ __forceinline__ uint32_t reached_by(const Pack<uint8_t> (&packs)[kPacks]) const {
    static_assert(kPacks * kPack <= 32);
    uint32_t bits = 0;
#pragma unroll
    for (int pack = kPacks - 1; pack >= 0; --pack) {
      const auto [low, high] = packs[pack].words;
      const uint32_t spread = (reached_by(low) & kTopBits) >> 4 | (reached_by(high) & kTopBits);
      // The product moves the eight bits side by side into its top byte, with no carries.
      bits = __funnelshift_l(spread * 0x00204081, bits, kPack);
    }
    return bits;
  }

 private:
  uint32_t top_, rest_;
};

template <int kPacks>
__device__ __forceinline__ uint32_t nonzero_bits(const Pack<uint8_t> (&packs)[kPacks]) {
  return ByteThreshold(1, /*is_low=*/true).reached_by(packs);
}

// One step of a transposition, which a warp takes together. Of the two numbers that say where a
// bit is, the digit kLanes of its lane changes places with the digit kBits of its place in the
// word. A row of the block must have more than kLanes threads.
template <int kLanes, int kBits>
__device__ __forceinline__ uint32_t trade_bits(uint32_t word) {
  constexpr uint32_t kLowerBits = ~0U / ((1U << kBits) + 1);  // such as 0x33333333 for 2
  const bool is_upper = (threadIdx.x & kLanes) != 0;
  const uint32_t other = __shfl_xor_sync(~0U, word, kLanes);
  if (kBits == 16) return __byte_perm(word, other, is_upper ? 0x3276 : 0x5410);
  if (kBits == 8) return __byte_perm(word, other, is_upper ? 0x3715 : 0x6240);
  return ptx::select_bits(is_upper ? ~kLowerBits : kLowerBits, word,
                          __funnelshift_l(other, other, is_upper ? 32 - kBits : kBits));
}

}  // namespace torch_ext::cuda
