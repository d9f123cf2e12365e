// Masks with one bit for each element: making them from bytes, and transposing them across lanes.
#pragma once

#include "cuda/common/pack.cuh"
#include "cuda/ptx/logic.cuh"

namespace torch_ext::cuda {

constexpr uint32_t kTopBits = 0x80808080;

// Tests byte >= threshold, for a threshold from 0 to 256, on the four bytes of a word at once
// (SWAR). The test is the carry out of byte + (256 - threshold). The top bits are added separately,
// so that no carry crosses into the next byte.
class ByteThreshold {
 public:
  // If `is_low`, the threshold must be at most 128. Otherwise it must be at least 128.
  __device__ ByteThreshold(uint32_t threshold, bool is_low)
      : top_(is_low ? kTopBits : 0), rest_(((is_low ? 128 : 256) - threshold) * 0x01010101) {}

  // The top bit of each byte of the result is that byte's test. The other bits are unspecified.
  __device__ __forceinline__ uint32_t reached_by(uint32_t bytes) const {
    return ptx::majority(bytes, top_, (bytes & ~kTopBits) + rest_);
  }

  // Bit 8p + i of the result is the test of byte i of pack p.
  template <int kPacks>
  __device__ __forceinline__ uint32_t reached_by(const Pack<uint8_t> (&packs)[kPacks]) const {
    static_assert(kPacks * kPack <= 32);
    uint32_t bits = 0;
#pragma unroll
    for (int pack = kPacks - 1; pack >= 0; --pack) {
      const auto [low, high] = packs[pack].words;
      const uint32_t spread = (reached_by(low) & kTopBits) >> 4 | (reached_by(high) & kTopBits);
      // The multiplication gathers the eight bits into the top byte, with no carries.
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

// One butterfly step of a bit-matrix transpose across a warp. Take a bit's address to be (lane,
// position in the word): this swaps the binary digit of the lane that is worth kLanes with the
// digit of the position that is worth kBits. The whole warp must call it, and blockDim.x must
// exceed kLanes.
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
