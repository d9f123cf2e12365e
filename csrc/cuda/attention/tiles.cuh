// Which tiles of the scores a block works on, and which of those it can skip.
#pragma once

#include "cuda/common/fragment.cuh"
#include "params/attention.h"

namespace torch_ext::cuda::attention {

struct Head {
  int batch, index;

  __device__ int key_head(const AttentionProblem& problem) const {
    return index / (problem.heads / problem.key_heads);
  }

  // Among all batch items and heads.
  __device__ int64_t position(const AttentionProblem& problem) const {
    return batch * problem.heads + index;
  }
};

// One of the `parts` into which each head is cut. Neighbouring blocks share a head, and so its
// operands in L2.
struct WorkItem {
  Head head;
  int part;

  __device__ WorkItem(uint32_t item, uint32_t heads, uint32_t parts) {
    const uint32_t pair = item / parts;
    head = {static_cast<int>(pair / heads), static_cast<int>(pair % heads)};
    part = item - pair * parts;
  }
};

// A tile is empty without kVisible, full with that alone, and partial otherwise.
using TileKind = uint32_t;
constexpr TileKind kVisible = 1, kHasKeyBias = 2, kHasFullMask = 4, kHasEdge = 8;

// Combines what the survey found in a tile's patches. Those past its end are hidden.
template <int kQueries, int kKeys>
__device__ __forceinline__ uint32_t findings(const MaskSurvey& survey, Head head, int query,
                                             int key) {
  constexpr int kPatch = MaskSurvey::kPatch;
  if (survey.findings == nullptr) return MaskSurvey::kSomeVisible;
  const int first = survey.first_patch(head.batch, head.index) + key / kPatch;
  uint32_t found = 0;
#pragma unroll
  for (int i = 0; i < kQueries / kPatch; ++i) {
    const int row = min(query / kPatch + i, survey.query_patches - 1);
    const uint8_t* in_row = survey.findings + (first + row * survey.key_patches);
#pragma unroll
    for (int j = 0; j < kKeys / kPatch; ++j) found |= __ldg(in_row + j);
  }
  return found;
}

// The tile that starts at (query, key).
template <int kQueries, int kKeys>
__device__ __forceinline__ TileKind classify(const AttentionProblem& problem, Head head, int query,
                                             int key) {
  if (key > min(query + kQueries, problem.queries) - 1 + problem.diagonal) return 0;
  const uint32_t of_keys = findings<MaskSurvey::kPatch, kKeys>(problem.key_survey, head, 0, key);
  const uint32_t of_full = findings<kQueries, kKeys>(problem.full_survey, head, query, key);
  if ((of_keys & of_full & MaskSurvey::kSomeVisible) == 0) return 0;
  const int last_key = key + kKeys - 1;
  return kVisible | (of_keys & MaskSurvey::kSomeBiased ? kHasKeyBias : 0) |
         (of_full & MaskSurvey::kSomeBiased ? kHasFullMask : 0) |
         (last_key > query + problem.diagonal || last_key >= problem.keys ? kHasEdge : 0);
}

// Goes through those of `count` tiles that are not empty. A whole warp walks together, and its
// lanes classify 32 tiles at a time.
template <class Classify>
class TileWalk {
 public:
  int index = 0;
  TileKind kind = 0;

  __device__ TileWalk(int count, Classify classify) : count_(count), classify_(classify) {}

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
  uint32_t pending_ = 0;
  TileKind own_ = 0;
  Classify classify_;
};

// Forward: the key tiles that some queries of a head see.
template <int kQueries, int kKeys>
__device__ __forceinline__ auto walk_keys(const AttentionProblem& problem, Head head, int query) {
  return TileWalk((problem.keys + kKeys - 1) / kKeys, [&problem, head, query](int tile) {
    return classify<kQueries, kKeys>(problem, head, query, tile * kKeys);
  });
}

// Backward walks the query tiles of every head that a key head serves.
struct QueryTile {
  Head head;
  int index;

  __device__ static QueryTile at(const AttentionBackward& params, Head key_head, uint32_t step) {
    const AttentionProblem& problem = params.problem;
    const int member = step / params.query_tiles;
    return {{key_head.batch, key_head.index * (problem.heads / problem.key_heads) + member},
            static_cast<int>(step) - member * params.query_tiles};
  }

  __device__ int first_query() const { return index * QueryTerms::kQueries; }

  // Among the tiles of all heads.
  __device__ int64_t position(const AttentionBackward& params) const {
    return head.position(params.problem) * params.query_tiles + index;
  }
};

template <int kKeys>
__device__ __forceinline__ auto walk_queries(const AttentionBackward& params, Head key_head,
                                             int key) {
  const int steps = params.problem.heads / params.problem.key_heads * params.query_tiles;
  return TileWalk(steps, [&params, key_head, key](int step) {
    const QueryTile tile = QueryTile::at(params, key_head, step);
    return classify<QueryTerms::kQueries, kKeys>(params.problem, tile.head, tile.first_query(),
                                                 key);
  });
}

}  // namespace torch_ext::cuda::attention
