// A pack is eight neighbouring elements of a row: the unit of a thread's vector loads and stores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "params/float_bits.h"

namespace torch_ext::cuda {

constexpr int kWarp = 32;
constexpr int kPack = 8;

// A pack's elements, converted for arithmetic. Here and in the kernels, W is an opmath type.
template <class W>
struct Values {
  W elements[kPack];

  __device__ W& operator[](int i) { return elements[i]; }
  __device__ const W& operator[](int i) const { return elements[i]; }
};

// Values whose element i is make(i).
template <class Make>
__device__ __forceinline__ auto generate(Make make) {
  Values<decltype(make(0))> values;
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = make(i);
  return values;
}

// A pack as it lies in memory. Whole words keep 16-bit elements two to a register.
template <class T>
struct Pack {
  static constexpr int kBytes = kPack * sizeof(T);
  static constexpr int kWords = kBytes / 4;

  uint32_t words[kWords];

  // Element i as opmath_t<T>, or as an integer if T is a byte.
  __device__ __forceinline__ auto operator[](int i) const {
    if constexpr (std::is_same_v<T, uint8_t>) {
      return __byte_perm(words[i / 4], 0, 0x4440 + i % 4);
    } else if constexpr (std::is_same_v<T, __half>) {
      const auto pair = bit_cast<__half2_raw>(words[i / 2]);
      return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return from_bits(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    } else if constexpr (std::is_same_v<T, float>) {
      return from_bits(words[i]);
    } else {
      return __hiloint2double(words[2 * i + 1], words[2 * i]);
    }
  }

  __device__ __forceinline__ auto values() const {
    return generate([&](int i) { return (*this)[i]; });
  }
};

// Rounds two floats to fp16 or bf16, to nearest even, and packs them into one word.
template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class T>
__device__ __forceinline__ Pack<T> narrow(const Values<opmath_t<T>>& values) {
  if constexpr (sizeof(T) > 2) {
    return bit_cast<Pack<T>>(values);
  } else {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < kPack; i += 2) {
      pack.words[i / 2] = narrow_pair<T>(values[i], values[i + 1]);
    }
    return pack;
  }
}

}  // namespace torch_ext::cuda
