// Saturating conversions to 8 bits, to nearest even. Each packs two codes, `low` in the low byte.
#pragma once

#include "params/quantise.h"

namespace torch_ext::cuda::ptx {

// NaN gives 0.
__device__ __forceinline__ uint32_t to_int8x2(float low, float high) {
  uint32_t codes[2];
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(codes[0]) : "f"(low));
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(codes[1]) : "f"(high));
  return __byte_perm(codes[0], codes[1], 0x40) & 0xFFFF;
}

template <CodeFormat kFormat>
__device__ __forceinline__ uint32_t to_float8x2(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  if constexpr (kFormat == CodeFormat::E4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  }
  return codes;
#else
  return Float8<kFormat>::encode(low) | Float8<kFormat>::encode(high) << 8;
#endif
}

}  // namespace torch_ext::cuda::ptx
