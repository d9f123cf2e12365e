// The loop of a work tile: which tiles of the scores it visits, and what masking each needs.
#pragma once

#include "cuda/attention/work.cuh"

namespace torch_ext::cuda::attention {

// What a tile of scores needs. A kind of 0 is skipped, and kVisible alone needs no masking.
using TileKind = uint32_t;
constexpr TileKind kVisible = 1;
constexpr TileKind kHasKeyBias = 2, kHasFullMask = 4;
constexpr TileKind kHasRightEdge = 8;  // of the window, or of the key sequence
constexpr TileKind kHasLeftEdge = 16;

// The union of the flags of a tile's mask blocks.
template <int kQueries, int kKeys>
__device__ __forceinline__ uint32_t block_flags(const BlockMask& mask, Head head, int query,
                                                int key) {
  constexpr int kBlockSize = BlockMask::kBlockSize;
  if (mask.flags == nullptr) return BlockMask::kSomeVisible;
  const int first = mask.first_block(head.item.batch, head.index) + key / kBlockSize;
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

// The kind of the tile that starts at (query, key), which the window reaches.
template <class Tiles>
__device__ __forceinline__ TileKind classify(const AttentionProblem& problem, Head head, int query,
                                             int key) {
  constexpr int kQueries = Tiles::kQueries, kKeys = Tiles::kKeys;
  const AttentionMasks& masks = problem.modifiers.masks;
  const uint32_t of_keys =
      block_flags<BlockMask::kBlockSize, kKeys>(masks.key_block_mask, head, 0, key);
  const uint32_t of_full = block_flags<kQueries, kKeys>(masks.full_block_mask, head, query, key);
  if ((of_keys & of_full & BlockMask::kSomeVisible) == 0) return 0;

  const Item<int>& item = head.item;
  const int last_query = min(query + kQueries, item.queries.length) - 1;
  const Interval<int> common = item.window.keys_of_all(query, last_query, item.keys.length);
  return kVisible | (of_keys & BlockMask::kSomeBiased ? kHasKeyBias : 0) |
         (of_full & BlockMask::kSomeBiased ? kHasFullMask : 0) |
         (common.starts_after(key, 0) ? kHasLeftEdge : 0) |
         (common.ends_before(key, kKeys - 1) ? kHasRightEdge : 0);
}

// Iterates over those of some tiles that are not skipped. A whole warp calls next() together,
// and its lanes classify 32 tiles at a time.
template <class Classify>
class TileIterator {
 public:
  int index = 0;
  TileKind kind = 0;

  __device__ TileIterator(Interval<int> tiles, Classify classify)
      : last_(tiles.last), first_(tiles.first - kWarp), classify_(classify) {}

  // Moves to the next tile, or at the first call to the first. Returns whether there is one.
  __device__ __forceinline__ bool next() {
    while (pending_ == 0) {
      first_ += kWarp;
      if (first_ > last_) return false;
      own_ = first_ + lane() <= last_ ? classify_(first_ + lane()) : 0;
      pending_ = __ballot_sync(~0U, own_ != 0);
    }
    const int holder = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    index = first_ + holder;
    kind = __shfl_sync(~0U, own_, holder);
    return true;
  }

 private:
  int last_, first_;
  uint32_t pending_ = 0;  // a bit for each lane whose tile is still to come
  TileKind own_ = 0;      // the kind of tile first_ + lane()
  Classify classify_;
};

// Forward's loop: the key tiles that a tile of queries sees.
template <class Tiles>
__device__ __forceinline__ auto visible_key_tiles(const AttentionProblem& problem, Head head,
                                                  int query) {
  const Item<int>& item = head.item;
  const int last_query = min(query + Tiles::kQueries, item.queries.length) - 1;
  const Interval<int> keys = item.window.keys_of_any(query, last_query, item.keys.length);
  return TileIterator(tiles_of<Tiles::kKeys>(keys), [&problem, head, query](int tile) {
    return classify<Tiles>(problem, head, query, tile * Tiles::kKeys);
  });
}

// Backward's loop: the query tiles that see a tile of keys, by their numbers for query_tile().
template <class Tiles>
__device__ __forceinline__ auto visible_query_tiles(const AttentionProblem& problem,
                                                    const BackwardWork& work) {
  const Interval<int> numbers{0, problem.group_size * work.tiles - 1};
  return TileIterator(numbers, [&problem, &work](int number) {
    const QueryTile tile = work.query_tile(problem, number);
    return classify<Tiles>(problem, tile.head, tile.first_query(), work.first_key);
  });
}

}  // namespace torch_ext::cuda::attention
