// The bits of an fp32 number, on the host and the device.
#pragma once

#include <cstring>

#include "params/rows.h"

namespace torch_ext {

constexpr uint32_t kSignBit = 0x80000000, kInfinityBits = 0x7F800000, kNanBits = 0x7FC00000;

template <class To, class From>
TORCH_EXT_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

TORCH_EXT_HOST_DEVICE uint32_t to_bits(float value) {
  return bit_cast<uint32_t>(value);
}

TORCH_EXT_HOST_DEVICE float from_bits(uint32_t bits) {
  return bit_cast<float>(bits);
}

}  // namespace torch_ext
