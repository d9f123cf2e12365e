// The 8-bit formats and their scales. A "code" is the byte that stores a quantised value.
//
// The encoders saturate, and have no branches so that loops over them vectorise.
#pragma once

#include "params/hifloat8.h"

namespace torch_ext {

enum class CodeFormat { Int8, HiFloat8, E4M3, E5M2 };

TORCH_EXT_HOST_DEVICE constexpr float largest_value(CodeFormat format) {
  switch (format) {
    case CodeFormat::Int8: return 127;
    case CodeFormat::HiFloat8: return 32768;
    case CodeFormat::E4M3: return 448;
    default: return 57344;
  }
}

// Converts to fp32 for the encoders. It rounds to odd, which avoids a double-rounding error.
TORCH_EXT_HOST_DEVICE float encodable(double value) {
  const auto nearest = static_cast<float>(value);
  const bool overshot = value < 0 ? nearest < value : nearest > value;
  const bool inexact = nearest < value || nearest > value;
  return from_bits((to_bits(nearest) - overshot) | inexact);
}

TORCH_EXT_HOST_DEVICE float encodable(float value) {
  return value;
}

TORCH_EXT_HOST_DEVICE uint32_t encode_int8(float value) {
  constexpr float kRounder = 0x1.8p23F;  // adding this leaves the integer in the low bits
  const float number = value == value ? value : 0.0F;
  const float floored = number > -128.0F ? number : -128.0F;
  return to_bits((floored < 127.0F ? floored : 127.0F) + kRounder) & 0xFF;
}

template <CodeFormat kFormat>
struct Float8 {
  static constexpr int kMantissaBits = kFormat == CodeFormat::E4M3 ? 3 : 2;
  static constexpr int kBias = kFormat == CodeFormat::E4M3 ? 7 : 15;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1 << 23);
  // An fp32 number whose last bit is worth one subnormal step.
  static constexpr uint32_t kSubnormalRounder = kSmallestNormal + (kDropped << 23);

  TORCH_EXT_HOST_DEVICE static uint32_t encode(float value) {
    const uint32_t magnitude = to_bits(value) & ~kSignBit;
    const uint32_t largest = to_bits(largest_value(kFormat));
    const uint32_t bits = magnitude < largest ? magnitude : largest;
    const uint32_t half_to_even = (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1);
    const uint32_t normal = (bits - kRebias + half_to_even) >> kDropped;
    const uint32_t subnormal =
        to_bits(from_bits(bits) + from_bits(kSubnormalRounder)) - kSubnormalRounder;
    const uint32_t code = bits < kSmallestNormal ? subnormal : normal;
    return magnitude > kInfinityBits ? 0x7F : code | (to_bits(value) & kSignBit) >> 24;
  }

  TORCH_EXT_HOST_DEVICE static float decode(uint32_t code) {
    const uint32_t magnitude = code & 0x7F;
    float value = from_bits((magnitude << kDropped) + kRebias);
    if (magnitude < 1U << kMantissaBits) {
      value = from_bits(kSubnormalRounder + magnitude) - from_bits(kSubnormalRounder);
    } else if (value > largest_value(kFormat)) {
      value = from_bits(magnitude == 0x7C ? kInfinityBits : kNanBits);
    }
    return (code & 0x80) != 0 ? -value : value;
  }
};

TORCH_EXT_HOST_DEVICE float decode(CodeFormat format, uint32_t code) {
  switch (format) {
    case CodeFormat::Int8: return static_cast<int8_t>(code);
    case CodeFormat::HiFloat8: return hifloat8::decode(code);
    case CodeFormat::E4M3: return Float8<CodeFormat::E4M3>::decode(code);
    default: return Float8<CodeFormat::E5M2>::decode(code);
  }
}

// A scalar argument that is either in device memory or passed by value.
struct ScalarArgument {
  const void* on_device = nullptr;  // opmath
  double on_host = 0;

  template <class W>
  TORCH_EXT_HOST_DEVICE W get() const {
    return on_device != nullptr ? *static_cast<const W*>(on_device) : static_cast<W>(on_host);
  }
};

// code = encode(value / scale + offset), or value * scale if not `divide`.
struct Quantisation {
  CodeFormat format = CodeFormat::Int8;
  bool divide = true;
  ScalarArgument scale, offset;
  void* row_scales = nullptr;  // [rows], opmath: if set, per-row scales are computed into it
};

// The scale that maps a row's amax to the format's largest value. A maximum skips NaN, so the
// caller also passes any sum over the row: if that is not finite, the scale is NaN.
template <class W>
TORCH_EXT_HOST_DEVICE W row_scale(CodeFormat format, W amax, W row_sum) {
  const W scale = amax / largest_value(format) + (row_sum - row_sum);
  return scale == 0 ? 1 : scale;
}

// out = (decode(code) - offset) * scale, or / scale if not `divide`.
struct Dequantise {
  int64_t rows, cols;
  ConstRows codes;
  CodeFormat format;
  bool divide;
  ConstRows scales;      // optional; opmath, broadcast over the codes
  ScalarArgument scale;  // without `scales`
  ScalarArgument offset;
  Rows out;
};

}  // namespace torch_ext
