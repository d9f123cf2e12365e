// Hopper's bulk copies, each started by one thread. Coordinates go innermost first.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace torch_ext::cuda::ptx {

// Loads a box, with zeros out of bounds. The barrier is told of all of its bytes.
__device__ __forceinline__ void tma_load(uint32_t target, const CUtensorMap& map, Mbarrier& barrier,
                                         int i0, int i1, int i2, int i3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2];"
      :
      : "r"(target), "l"(&map), "r"(barrier.address()), "r"(i0), "r"(i1), "r"(i2), "r"(i3)
      : "memory");
}

// Both addresses and the size are multiples of 16.
__device__ __forceinline__ void load_bytes(uint32_t target, const void* source, uint32_t bytes,
                                           Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(target), "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// How soon L2 gives up the lines that a copy touches.
enum class Eviction { Normal, First };

template <Eviction kEviction>
__device__ __forceinline__ uint64_t cache_policy() {
  uint64_t policy;
  if constexpr (kEviction == Eviction::First) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Stores a box, but for what is out of bounds. No coordinate is negative.
template <Eviction kEviction = Eviction::Normal>
__device__ __forceinline__ void tma_store(const CUtensorMap& map, uint32_t source, int i0, int i1,
                                          int i2, int i3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint "
      "[%0, {%2, %3, %4, %5}], [%1], %6;"
      :
      : "l"(&map), "r"(source), "r"(i0), "r"(i1), "r"(i2), "r"(i3), "l"(cache_policy<kEviction>())
      : "memory");
}

// The same, but adds to what is there. The sum is formed in L2.
template <Eviction kEviction = Eviction::Normal>
__device__ __forceinline__ void tma_reduce_add(const CUtensorMap& map, uint32_t source, int i0,
                                               int i1, int i2, int i3) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group.L2::cache_hint "
      "[%0, {%2, %3, %4, %5}], [%1], %6;"
      :
      : "l"(&map), "r"(source), "r"(i0), "r"(i1), "r"(i2), "r"(i3), "l"(cache_policy<kEviction>())
      : "memory");
}

__device__ __forceinline__ void commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all of this thread's groups of stores but the latest `kPending` have read their
// sources.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(kPending) : "memory");
}

}  // namespace torch_ext::cuda::ptx
