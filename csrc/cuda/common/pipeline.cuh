// A block with one producer and two consumer warpgroups, and the rings of buffers between them,
// which one thread fills by TMA. Needs sm_90.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/ptx/barrier.cuh"

namespace torch_ext::cuda {

// Lives in shared memory. Each side counts its own turns, from 0.
template <int kStages>
class Pipeline {
 public:
  __device__ static uint32_t stage(uint32_t turn) { return turn % kStages; }

  // By one thread, before fence_async_proxy and a barrier of the block.
  __device__ void init(int consumer_warps) {
    for (int i = 0; i < kStages; ++i) {
      full_[i].init(1);
      empty_[i].init(consumer_warps);
    }
  }

  // Waits for a free stage, and returns the barrier that its `bytes` report to.
  __device__ ptx::Mbarrier& produce(uint32_t turn, uint32_t bytes) {
    return produce(turn, bytes, [](uint32_t) {});
  }

  // The same, with write(stage) for a part of the stage that the producer fills itself.
  template <class Write>
  __device__ ptx::Mbarrier& produce(uint32_t turn, uint32_t bytes, Write write) {
    empty_[stage(turn)].wait(parity(turn) ^ 1);
    write(stage(turn));
    full_[stage(turn)].arrive_and_expect(bytes);
    return full_[stage(turn)];
  }

  __device__ void wait(uint32_t turn) const { full_[stage(turn)].wait(parity(turn)); }

  // By every consumer warp, once it has read the stage and its products have been waited for.
  __device__ void release(uint32_t turn) {
    __syncwarp();
    if (lane() == 0) empty_[stage(turn)].arrive();
  }

 private:
  __device__ static uint32_t parity(uint32_t turn) { return turn / kStages % 2; }

  ptx::Mbarrier full_[kStages], empty_[kStages];
};

constexpr int kConsumers = 2, kWarpgroupWarps = kWarpgroup / kWarp;
constexpr int kSpecialisedThreads = (1 + kConsumers) * kWarpgroup;

// Runs produce() on one warp and consume(warp) on eight, which get the registers that the
// producer's warpgroup gives up. The block has a multiprocessor to itself.
template <int kProducerRegisters, class Shared, class Produce, class Consume>
__device__ __forceinline__ void specialise(Shared& shared, Produce produce, Consume consume) {
  constexpr int kRegistersAtLaunch = 65536 / kSpecialisedThreads / 8 * 8;
  constexpr int kGivenToEach = (kRegistersAtLaunch - kProducerRegisters) / kConsumers;
  if (threadIdx.x == 0) {
    shared.init_pipelines();
    ptx::fence_async_proxy();
  }
  __syncthreads();
  const int own_warp = warp();
  if (own_warp < kWarpgroupWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (own_warp == 0) produce();
  } else {
    ptx::grow_registers<kRegistersAtLaunch + kGivenToEach>();
    consume(own_warp - kWarpgroupWarps);
  }
}

}  // namespace torch_ext::cuda
