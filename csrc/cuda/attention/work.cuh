// The work tiles of the fused kernels, which are the same for a padded and a packed batch.
//
// Forward, a work tile is one tile of a head's queries, and its loop goes over the key tiles.
// Backward, a work tile is one tile of a key head's keys, and its loop goes over the query tiles.
// With splits it is several such tiles, one after another.
#pragma once

#include "cuda/common/fragment.cuh"
#include "params/attention.h"

namespace torch_ext::cuda::attention {

// One head of one batch item. Where registers are short the item lies in shared memory, and each
// use reads it anew.
struct Head {
  const Item<int>& item;
  int index;

  // A query's index in a dense [batch, heads, rows] tensor, such as the statistics.
  __device__ int64_t dense_row(const AttentionProblem& problem, int query) const {
    return int64_t{item.batch * problem.heads + index} * problem.sequences.query_rows +
           (item.queries.offset + query);
  }

  __device__ int64_t dropout_row(const AttentionProblem& problem, int query) const {
    return item.dropout_row(problem.sequences.query_rows, problem.heads, index, query);
  }

  // The row `row` of this head's queries, or keys, in `tensor`.
  template <class T>
  __device__ T* row(const HeadTensor& tensor, const Sequence<int>& sequence, int row) const {
    return tensor.row<T>(item.batch, index, sequence.offset + row);
  }
};

// One of the parts into which a WorkList cuts each head. Work tiles with neighbouring indices share
// a head, so the CTAs that run together find its operands in L2.
struct WorkTile : ListedItem {
  int head, part;

  // The number of work tiles. For a packed batch the host knows only an upper bound.
  __device__ static uint32_t count(const WorkList& list, uint32_t heads) {
    return heads * (list.size != nullptr ? __ldg(list.size) : list.capacity);
  }

  __device__ __forceinline__ static WorkTile at(const AttentionProblem& problem,
                                                const WorkList& list, uint32_t heads,
                                                uint32_t index) {
    ListedItem listed;
    if (list.items != nullptr) {
      listed = list.items[index / heads];
    } else {
      const int batch = index / (heads * list.max_parts);
      listed = {problem.sequences.padded(batch), batch * list.max_parts, list.max_parts,
                batch * problem.query_tiles.max_parts};
    }
    const uint32_t in_item = index - listed.first_part * heads, head = in_item / listed.parts;
    return {listed, static_cast<int>(head), static_cast<int>(in_item - head * listed.parts)};
  }
};

// The tiles of kRows that hold a part of `rows`.
template <int kRows>
__device__ __forceinline__ Interval<int> tiles_of(Interval<int> rows) {
  if (rows.size() == 0) return {0, -1};
  return {static_cast<int>(static_cast<uint32_t>(rows.first) / kRows),
          static_cast<int>(static_cast<uint32_t>(rows.last) / kRows)};
}

template <class Tiles>
struct ForwardWork {
  Item<int> item;
  int head, first_query;

  // Under a causal mask the last queries have the most work, so they start first.
  __device__ __forceinline__ static ForwardWork at(const AttentionProblem& problem,
                                                   uint32_t index) {
    const WorkTile work = WorkTile::at(problem, problem.query_tiles, problem.heads, index);
    return {work.item, work.head, (work.parts - 1 - work.part) * Tiles::kQueries};
  }
};

// A tile of one head's queries, in backward.
struct QueryTile {
  Head head;
  int index;

  __device__ int first_query() const { return index * kBackwardTileQueries; }
};

// Backward's work on one tile of keys.
struct BackwardWork {
  Item<int> item;
  int key_head, first_key, split;
  int first_tile, tiles;              // of each head: the query tiles that the window reaches
  int first_scratch, tiles_per_head;  // of the item, among all query tiles

  template <class Tiles>
  __device__ __forceinline__ static BackwardWork of(const AttentionProblem& problem,
                                                    const WorkTile& work, int first_key) {
    BackwardWork result{.item = work.item, .key_head = work.head, .split = work.part};
    result.first_scratch = work.first_query_tile * problem.heads;
    result.tiles_per_head =
        (static_cast<uint32_t>(work.item.queries.length) + Tiles::kQueries - 1) / Tiles::kQueries;
    result.move_to<Tiles>(first_key);
    return result;
  }

  template <class Tiles>
  __device__ __forceinline__ void move_to(int key) {
    const int last_key = min(key + Tiles::kKeys, item.keys.length) - 1;
    const Interval<int> reached =
        tiles_of<Tiles::kQueries>(item.window.queries_of_any(key, last_key, item.queries.length));
    first_key = key;
    first_tile = reached.first;
    tiles = reached.size();
  }

  // Numbers those query tiles of all the heads that share the key head, a head after another.
  __device__ QueryTile query_tile(const AttentionProblem& problem, uint32_t number) const {
    const int member = number / tiles;
    return {{item, key_head * problem.group_size + member},
            first_tile + static_cast<int>(number) - member * tiles};
  }

  // The tile's index in scratch memory, which is its index as a WorkTile of problem.query_tiles.
  __device__ int scratch_index(const QueryTile& tile) const {
    return first_scratch + tile.head.index * tiles_per_head + tile.index;
  }
};

}  // namespace torch_ext::cuda::attention
