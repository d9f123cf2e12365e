// Integer instructions that nvcc would otherwise rearrange for the worse.
#pragma once

#include <cstdint>

namespace torch_ext::cuda::ptx {

// The lane index, from a volatile read. The compiler cannot hoist what depends on it out of a loop,
// where that would occupy registers. CCCL's get_sreg_laneid is not volatile.
__device__ __forceinline__ int fresh_lane() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

// Any function of three bits is one instruction.
template <int kTruthTable>
__device__ __forceinline__ uint32_t bitwise(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "n"(kTruthTable));
  return result;
}

__device__ __forceinline__ uint32_t majority(uint32_t a, uint32_t b, uint32_t c) {
  return bitwise<0xE8>(a, b, c);
}

__device__ __forceinline__ uint32_t select_bits(uint32_t where, uint32_t then, uint32_t otherwise) {
  return bitwise<0xCA>(where, then, otherwise);
}

}  // namespace torch_ext::cuda::ptx
