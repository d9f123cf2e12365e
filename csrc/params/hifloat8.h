// HiFloat8, a tapered 8-bit float: the further the exponent is from 0, the fewer mantissa bits.
#pragma once

#include "params/float_bits.h"

namespace torch_ext::hifloat8 {

constexpr uint32_t kNan = 0x80, kInfinity = 0x6F, kLargest = 0x6E;

// The fp32 bits of the magnitude that bits 6..0 of a code stand for.
TORCH_EXT_HOST_DEVICE constexpr uint32_t magnitude_bits(uint32_t code) {
  if (code == 0) return 0;
  if (code == kInfinity) return kInfinityBits;
  if (code < 0x08) return (127 - 23 + code) << 23;

  // A code starts with a prefix that gives the exponent's width. The exponent follows as a sign and
  // a magnitude, whose leading one is implied.
  const uint32_t exponent_bits = code >= 0x20 ? 1 + (code >> 5) : code >= 0x10 ? 1 : 0;
  const uint32_t mantissa_bits = exponent_bits <= 2 ? 3 : 5 - exponent_bits;
  const uint32_t mantissa = code & ((1U << mantissa_bits) - 1);
  uint32_t biased = 127;
  if (exponent_bits > 0) {
    const uint32_t leading = 1U << (exponent_bits - 1);
    const uint32_t field = code >> mantissa_bits;
    const uint32_t magnitude = leading | (field & (leading - 1));
    biased = (field & leading) != 0 ? 127 - magnitude : 127 + magnitude;
  }
  return biased << 23 | mantissa << (23 - mantissa_bits);
}

TORCH_EXT_HOST_DEVICE float decode(uint32_t code) {
  if (code == kNan) return from_bits(kNanBits);
  return from_bits((code & 0x80) << 24 | magnitude_bits(code & 0x7F));
}

// Encodes by table look-up. A code has at most three mantissa bits, and rounding (ties away from
// zero) depends on one more, so the index is the fp32 exponent and the top four mantissa bits.
struct alignas(16) EncodingTable {
  static constexpr int kShift = 23 - 4;
  static constexpr int kFirst = (127 - 24) << 4;  // 2^-24, which rounds to zero
  static constexpr int kSize = 40 << 4;           // up to 2^16, which saturates

  uint8_t codes[kSize];

  TORCH_EXT_HOST_DEVICE static int index(float value) {
    const uint32_t magnitude = to_bits(value) & ~kSignBit;
    const int step = static_cast<int>(magnitude >> kShift) - kFirst;
    const int clamped = step < 0 ? 0 : step >= kSize ? kSize - 1 : step;
    return magnitude > kInfinityBits ? 0 : clamped;
  }

  // Gives `code` the sign of `value`. Zero stays positive, because the code 0x80 means NaN.
  TORCH_EXT_HOST_DEVICE static uint32_t with_sign(uint32_t code, float value) {
    return code == 0 ? 0 : code | (to_bits(value) & kSignBit) >> 24;
  }

  TORCH_EXT_HOST_DEVICE uint32_t encode(float value) const {
    return with_sign(codes[index(value)], value);
  }
};

constexpr EncodingTable make_encoding_table() {
  // Each code starts at the midpoint between its value and the next lower one.
  EncodingTable table{};
  for (uint32_t code = 1; code < 0x80; ++code) {
    if (code == kInfinity) continue;
    const uint32_t value = magnitude_bits(code);
    uint32_t below = 0;
    for (uint32_t other = 1; other < 0x80; ++other) {
      const uint32_t candidate = magnitude_bits(other);
      if (candidate < value && candidate > below) below = candidate;
    }
    const uint32_t midpoint = below == 0 ? value - (1U << 23) : below + (value - below) / 2;
    table.codes[(midpoint >> EncodingTable::kShift) - EncodingTable::kFirst] = code;
  }
  for (int i = 1; i < EncodingTable::kSize; ++i) {
    if (table.codes[i] == 0) table.codes[i] = table.codes[i - 1];
  }
  return table;
}

static_assert(make_encoding_table().codes[EncodingTable::kSize - 1] == kLargest);

}  // namespace torch_ext::hifloat8
