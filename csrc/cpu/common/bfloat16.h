// Loading and storing a vector of floats as bf16, in fewer instructions than ATen needs.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

namespace torch_ext::cpu {

#ifdef CPU_CAPABILITY_AVX2
inline at::vec::Vectorized<float> load_bfloat16(const c10::BFloat16* source) {
  constexpr int kZeros = -1;
  const __m256i spread =
      _mm256_setr_epi16(kZeros, 0x0100, kZeros, 0x0302, kZeros, 0x0504, kZeros, 0x0706, kZeros,
                        0x0908, kZeros, 0x0B0A, kZeros, 0x0D0C, kZeros, 0x0F0E);
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), spread));
}

inline void store_bfloat16(c10::BFloat16* target, at::vec::Vectorized<float> value) {
  using Words = at::vec::Vectorized<int32_t>;
  const Words bits = at::vec::cast<int32_t>(value);
  const Words half_to_even = Words(0x7FFF) + (Words(_mm256_srli_epi32(bits, 16)) & Words(1));
  // Rounding could carry out of a NaN's mantissa, so a NaN is set to all ones.
  const Words rounded = (bits + half_to_even) | at::vec::cast<int32_t>(value.isnan());
  const __m256i high_halves = _mm256_shuffle_epi8(rounded, _mm256_set1_epi64x(0x0F0E0B0A07060302));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                   _mm256_castsi256_si128(_mm256_permute4x64_epi64(high_halves, 0b1000)));
}
#else
inline at::vec::Vectorized<float> load_bfloat16(const c10::BFloat16* source) {
  at::vec::Vectorized<float> value;
  at::vec::load_to_float(source, value);
  return value;
}

inline void store_bfloat16(c10::BFloat16* target, at::vec::Vectorized<float> value) {
  at::vec::convert_from_float<c10::BFloat16>(value, value)
      .store(target, at::vec::Vectorized<float>::size());
}
#endif

}  // namespace torch_ext::cpu
