// Which tiles of the scores a CTA works on, and which of those it can skip.
//
// Forward, a work tile is one tile of a head's queries, and its loop goes over the key tiles.
// Backward, a work tile is one tile of a key head's keys, and its loop goes over the query tiles.
#pragma once

#include "cuda/common/fragment.cuh"
#include "params/attention.h"

namespace torch_ext::cuda::attention {

// How many tiles cover the longest sequence.
template <int kRows>
__host__ __device__ int count_tiles(const Sequences<int>& sequences) {
  return (sequences.max_length() + kRows - 1) / kRows;
}

// One of the `parts` into which each head is cut. Work tiles with neighbouring indices share a
// head, so the CTAs that run together find its operands in L2.
struct WorkTile {
  Head head;
  int part;

  __device__ WorkTile(uint32_t index, uint32_t heads, uint32_t parts) {
    const uint32_t pair = index / parts;
    head = {static_cast<int>(pair / heads), static_cast<int>(pair % heads)};
    part = index - pair * parts;
  }
};

template <class Tiles>
struct ForwardWorkTile {
  Head head;
  int first_query;

  __host__ __device__ static int count(const AttentionProblem& problem) {
    return problem.batch * problem.heads * count_tiles<Tiles::kQueries>(problem.queries);
  }

  // Under a causal mask the last queries have the most work, so they start first.
  __device__ static ForwardWorkTile at(const AttentionProblem& problem, uint32_t index) {
    const int parts = count_tiles<Tiles::kQueries>(problem.queries);
    const WorkTile work(index, problem.heads, parts);
    return {work.head, (parts - 1 - work.part) * Tiles::kQueries};
  }
};

// Backward's work tiles for each key head. A split takes every key_parts()-th tile of keys.
template <class Tiles>
__host__ __device__ int key_parts(const AttentionBackward& params) {
  return params.splits > 0 ? params.splits : count_tiles<Tiles::kKeys>(params.problem.keys);
}

// What a tile of scores needs. A kind of 0 is skipped, and kVisible alone needs no masking.
using TileKind = uint32_t;
constexpr TileKind kVisible = 1;
constexpr TileKind kHasKeyBias = 2, kHasFullMask = 4;
constexpr TileKind kHasEdge = 8;  // of the window, or of the key sequence

// The union of the flags of a tile's mask blocks.
template <int kQueries, int kKeys>
__device__ __forceinline__ uint32_t block_flags(const BlockMask& mask, Head head, int query,
                                                int key) {
  constexpr int kBlockSize = BlockMask::kBlockSize;
  if (mask.flags == nullptr) return BlockMask::kSomeVisible;
  const int first = mask.first_block(head.item, head.index) + key / kBlockSize;
  uint32_t flags = 0;
#pragma unroll
  for (int i = 0; i < kQueries / kBlockSize; ++i) {
    const int row = min(query / kBlockSize + i, mask.query_blocks - 1);
    const uint8_t* in_row = mask.flags + (first + row * mask.key_blocks);
#pragma unroll
    for (int j = 0; j < kKeys / kBlockSize; ++j) flags |= __ldg(in_row + j);
  }
  return flags;
}

// The kind of the tile that starts at (query, key).
template <class Tiles>
__device__ __forceinline__ TileKind classify(const AttentionProblem& problem, Head head, int query,
                                             int key) {
  constexpr int kQueries = Tiles::kQueries, kKeys = Tiles::kKeys;
  const int last_query = min(query + kQueries, problem.queries[head.item].length) - 1;
  const int keys = problem.keys[head.item].length;
  if (!problem.window.keys_of_any(query, last_query, keys).has_any(key, kKeys)) return 0;

  const AttentionMasks& masks = problem.modifiers.masks;
  const uint32_t of_keys =
      block_flags<BlockMask::kBlockSize, kKeys>(masks.key_block_mask, head, 0, key);
  const uint32_t of_full = block_flags<kQueries, kKeys>(masks.full_block_mask, head, query, key);
  if ((of_keys & of_full & BlockMask::kSomeVisible) == 0) return 0;
  return kVisible | (of_keys & BlockMask::kSomeBiased ? kHasKeyBias : 0) |
         (of_full & BlockMask::kSomeBiased ? kHasFullMask : 0) |
         (problem.window.keys_of_all(query, last_query, keys).has_all(key, kKeys) ? 0 : kHasEdge);
}

// Iterates over those of `count` tiles that are not skipped. A whole warp calls next() together,
// and its lanes classify 32 tiles at a time.
template <class Classify>
class TileIterator {
 public:
  int index = 0;
  TileKind kind = 0;

  __device__ TileIterator(int count, Classify classify) : count_(count), classify_(classify) {}

  // Moves to the next tile, or at the first call to the first. Returns whether there is one.
  __device__ __forceinline__ bool next() {
    while (pending_ == 0) {
      first_ += kWarp;
      if (first_ >= count_) return false;
      own_ = first_ + lane() < count_ ? classify_(first_ + lane()) : 0;
      pending_ = __ballot_sync(~0U, own_ != 0);
    }
    const int holder = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    index = first_ + holder;
    kind = __shfl_sync(~0U, own_, holder);
    return true;
  }

 private:
  int count_, first_ = -kWarp;
  uint32_t pending_ = 0;  // a bit for each lane whose tile is still to come
  TileKind own_ = 0;      // the kind of tile first_ + lane()
  Classify classify_;
};

// Forward's loop: the key tiles that a tile of queries sees.
template <class Tiles>
__device__ __forceinline__ auto visible_key_tiles(const AttentionProblem& problem, Head head,
                                                  int query) {
  const int count = (problem.keys[head.item].length + Tiles::kKeys - 1) / Tiles::kKeys;
  return TileIterator(count, [&problem, head, query](int tile) {
    return classify<Tiles>(problem, head, query, tile * Tiles::kKeys);
  });
}

// A tile of one head's queries, in backward.
struct QueryTile {
  Head head;
  int index;

  // Numbers the query tiles of all the heads that share `key_head`, a head after another.
  __device__ static QueryTile at(const AttentionBackward& params, Head key_head, uint32_t number) {
    const int member = number / params.query_tiles;
    return {{key_head.item, key_head.index * params.problem.group_size + member},
            static_cast<int>(number) - member * params.query_tiles};
  }

  __device__ int first_query() const { return index * kBackwardTileQueries; }

  // The tile's index in [batch, heads, query_tiles] scratch memory.
  __device__ int64_t scratch_index(const AttentionBackward& params) const {
    return int64_t{head.item * params.problem.heads + head.index} * params.query_tiles + index;
  }
};

// Backward's loop: the query tiles that see a tile of keys, by their numbers for QueryTile::at.
template <class Tiles>
__device__ __forceinline__ auto visible_query_tiles(const AttentionBackward& params, Head key_head,
                                                    int key) {
  const int count = params.problem.group_size * params.query_tiles;
  return TileIterator(count, [&params, key_head, key](int number) {
    const QueryTile tile = QueryTile::at(params, key_head, number);
    return classify<Tiles>(params.problem, tile.head, tile.first_query(), key);
  });
}

}  // namespace torch_ext::cuda::attention
