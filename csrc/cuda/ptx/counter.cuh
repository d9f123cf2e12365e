// A counter in global memory, through which CTAs order their other accesses.
//
// Not cuda::atomic_ref: that takes a generic address and returns a value, so it compiles to ATOM
// and LD where these are REDG and LDG.
#pragma once

#include <cstdint>

#include "cuda/ptx/spin.cuh"

namespace torch_ext::cuda::ptx {

// Publishes all that this thread has done, or has seen others do through a barrier.
__device__ __forceinline__ void increment_and_release(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;"
               :
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
}

// Waits until the counter has reached `count`, and sees what each of those increments published.
// The difference is right even after the counter has wrapped.
__device__ __forceinline__ void wait_and_acquire(const uint32_t* counter, uint32_t count) {
  asm volatile(TORCH_EXT_SPIN(".reg .s32 lead;\n"
                              "ld.acquire.gpu.global.u32 lead, [%0];\n"
                              "sub.s32 lead, lead, %1;\n"
                              "setp.ge.s32 is_done, lead, 0;\n")
               :
               : "l"(__cvta_generic_to_global(counter)), "r"(count)
               : "memory");
}

}  // namespace torch_ext::cuda::ptx
