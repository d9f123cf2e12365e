// What the wgmma kernels share: a block is one producer and two consumer warpgroups.
//
// The producer alone picks the work and reads the survey of the masks. It tells the consumers what
// each stage holds, which keeps those latencies and registers out of their loop.
#pragma once

#include "cuda/attention/tiles.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/tile.cuh"

namespace torch_ext::cuda::attention {

constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;

// Beside the sums of large heads, the consumers need more.
template <int kSize>
constexpr int kProducerRegisters = kSize == 64 ? 56 : 40;

// A pipeline whose stages each come with a note, which lasts until the stage is released.
template <class Note, int kStages>
class NotedPipeline : public Pipeline<kStages> {
 public:
  __device__ ptx::Mbarrier& produce(uint32_t turn, uint32_t bytes, const Note& note) {
    return Pipeline<kStages>::produce(turn, bytes, [&](uint32_t stage) { notes_[stage] = note; });
  }

  __device__ const Note& receive(uint32_t turn) const {
    this->wait(turn);
    return notes_[this->stage(turn)];
  }

 private:
  Note notes_[kStages];
};

// What a block's next item is. One without tiles loads nothing, and its results are zeros.
enum class Work : uint32_t { Tiles, NoTiles, Finished };

// Beside a tile's kind in its note.
constexpr TileKind kEndsItem = 1 << 4;

// The producer warp calls body(item) for its share of `items`.
template <class Body>
__device__ __forceinline__ void for_each_item(const AttentionProblem& problem, uint32_t items,
                                              Body body) {
  for (uint32_t item = blockIdx.x; item < items; item += gridDim.x) {
    body(item);
    if (problem.items_taken == nullptr) continue;
    if (lane() == 0) item = atomicAdd(problem.items_taken, 1);
    item = __shfl_sync(~0U, item, 0);
  }
}

// Its first lane calls load(index, kind) for the tile at which `tiles` stands, and the rest.
template <class Walk, class Load>
__device__ __forceinline__ void for_each_tile(Walk& tiles, uint32_t& turn, Load load) {
  for (bool has_more = true; has_more; ++turn) {
    const int index = tiles.index;
    const TileKind kind = tiles.kind;
    has_more = tiles.next();
    if (lane() == 0) load(index, has_more ? kind : kind | kEndsItem);
  }
}

// Starts product = left[row .. row + 64] right^T, as a group of its own.
template <class T, int kGroups, int kLeftRows, int kSize>
__device__ __forceinline__ void start_scores(float (&product)[kGroups][4],
                                             const Tile<T, kLeftRows, kSize>& left, int row,
                                             const Tile<T, 8 * kGroups, kSize>& right) {
  ptx::pin(product);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kSize; k += 16)
    ptx::wgmma<T>(product, left.operand(row, k), right.operand(0, k), k > 0);
  ptx::wgmma_commit();
}

// Starts sums += left right, likewise.
template <class T, int kGroups, int kSteps>
__device__ __forceinline__ void start_sums(float (&sums)[kGroups][4], uint32_t (&left)[kSteps][4],
                                           const Tile<T, 16 * kSteps, 8 * kGroups>& right) {
  ptx::pin(sums);
  ptx::pin(left);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    ptx::wgmma<T>(sums, left[step], right.template operand<true>(16 * step, 0), true);
  ptx::wgmma_commit();
}

}  // namespace torch_ext::cuda::attention
