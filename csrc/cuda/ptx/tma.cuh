// TMA copies between global and shared memory, each started by one thread. Coordinates go innermost
// first. The stores are not CCCL's, which take no L2 cache hint.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace torch_ext::cuda::ptx {

// Loads a box, with zeros out of bounds. All of the box's bytes count towards the barrier.
template <class... Int>
__device__ __forceinline__ void tma_load(void* target, const CUtensorMap& map, Mbarrier& barrier,
                                         Int... coordinates) {
  const int32_t corner[] = {coordinates...};
  cccl::cp_async_bulk_tensor(cccl::space_cluster, cccl::space_global, target, &map, corner,
                             barrier.handle());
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

}  // namespace torch_ext::cuda::ptx
