// How the warps of a Hopper block wait for each other, and for asynchronous work.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/spin.cuh"

namespace torch_ext::cuda::ptx {

// Lives in shared memory. A phase ends once its arrivals, and the bytes expected, are all in.
class Mbarrier {
 public:
  __device__ uint32_t address() const { return shared_address(&state_); }

  __device__ void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address()) : "memory");
  }

  __device__ void arrive_and_expect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the latest phase with this parity. Before the first, 1 has ended.
  __device__ void wait(uint32_t parity) const {
    asm volatile(TORCH_EXT_SPIN("mbarrier.try_wait.parity.shared::cta.b64 is_done, [%0], %1;\n")
                 :
                 : "r"(address()), "r"(parity)
                 : "memory");
  }

 private:
  uint64_t state_;
};

// Orders this thread's accesses to shared memory before those of TMA and wgmma that follow.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier for some of a block's warps. Barrier 0 belongs to __syncthreads.
__device__ __forceinline__ void sync_threads(uint32_t barrier, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// Counts towards such a barrier without waiting for it.
__device__ __forceinline__ void arrive_threads(uint32_t barrier, uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

// A warpgroup gives up registers, so that another can take them.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

}  // namespace torch_ext::cuda::ptx
