// Attention forward with mma.sync.
//
// A block owns 128 queries of one head, and walks the tiles of 64 keys that they see, copying the
// next while it works on one. Scores never leave a warp's registers. Q is read and the output
// written once; K and V are read once per block, mostly from L2.
#include "cuda/attention/launch.cuh"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/warp_product.cuh"

#ifndef TORCH_EXT_TUNE_ATTENTION_MMA_QUERIES
#define TORCH_EXT_TUNE_ATTENTION_MMA_QUERIES 128  // sweep: 64
#endif
// For heads of up to 64.
#ifndef TORCH_EXT_TUNE_ATTENTION_MMA_FRAGMENTS
#define TORCH_EXT_TUNE_ATTENTION_MMA_FRAGMENTS 2  // sweep: 1
#endif

namespace torch_ext::cuda::attention {
namespace {

constexpr int kQueries = TORCH_EXT_TUNE_ATTENTION_MMA_QUERIES, kKeys = 64;

// Where registers allow, a warp takes two fragments of queries, which halves its loads of K and V.
template <int kSize>
constexpr int kFragments = kSize == 64 ? TORCH_EXT_TUNE_ATTENTION_MMA_FRAGMENTS : 1;

template <int kSize>
constexpr int kThreads = kQueries / (16 * kFragments<kSize>)*kWarp;

template <class T, int kSize>
struct Storage {
  Tile<T, kQueries, kSize> query;
  Tile<T, kKeys, kSize> key[2], value[2];
};

}  // namespace

template <class T, int kSize>
__global__ __launch_bounds__(kThreads<kSize>) void attention_forward_mma(
    const __grid_constant__ AttentionProblem problem) {
#if TORCH_EXT_HAS_MMA
  constexpr int kCount = kFragments<kSize>;
  auto& shared = shared_storage<Storage<T, kSize>>();
  // Under a causal mask the last queries have the most work, so they start first.
  const int parts = (problem.queries + kQueries - 1) / kQueries;
  const WorkItem work(blockIdx.x, problem.heads, parts);
  const Head head = work.head, key_head{head.batch, head.key_head(problem)};
  const int first_query = (parts - 1 - work.part) * kQueries, row = warp() * 16 * kCount;

  auto tiles = walk_keys<kQueries, kKeys>(problem, head, first_query);
  const auto copy_next = [&](int stage) {
    if (!tiles.next()) return false;
    copy_rows<kThreads<kSize>>(shared.key[stage], problem.key, key_head, tiles.index * kKeys,
                               problem.keys);
    copy_rows<kThreads<kSize>>(shared.value[stage], problem.value, key_head, tiles.index * kKeys,
                               problem.keys);
    return true;
  };
  bool has_tile = copy_next(0);
  if (has_tile)
    copy_rows<kThreads<kSize>>(shared.query, problem.query, head, first_query, problem.queries);

  const FragmentDropout dropout(problem.dropout);
  OnlineSoftmax<T, kSize, kKeys> softmax[kCount];
  Accumulator<kSize> out[kCount] = {};
  const auto queries_of = [&](int fragment) {
    return Queries{problem, head, first_query + row + 16 * fragment};
  };

  for (int stage = 0; has_tile; stage ^= 1) {
    const int key = tiles.index * kKeys;
    const TileKind kind = tiles.kind;
    ptx::commit_copies();
    ptx::wait_for_copies();
    __syncthreads();  // this stage has come, and the other has been read
    has_tile = copy_next(stage ^ 1);
    if (first_query + row >= problem.queries) continue;

    Accumulator<kKeys> scores[kCount] = {};
    multiply<T, kSize, false>(scores, from_rows(shared.query, row), shared.key[stage]);
    LeftOperand<kKeys> weights[kCount];
#pragma unroll
    for (int f = 0; f < kCount; ++f) {
      softmax[f].weigh(scores[f], queries_of(f), kind, key, dropout,
                       softmax[f].draw(dropout, queries_of(f), key));
      softmax[f].rescale(out[f]);
      narrow<T>(scores[f], weights[f]);
    }
    multiply<T, kKeys, true>(out, from_registers(weights), shared.value[stage]);
  }

#pragma unroll
  for (int f = 0; f < kCount; ++f) softmax[f].finish(out[f], queries_of(f));
#else
  __trap();
#endif
}

Status forward_with_mma(const AttentionProblem& problem, Stream stream) {
  const int64_t blocks = problem.batch * problem.heads * ceil_div(problem.queries, kQueries);
  return dispatch_tiles(problem, [&]<class T, int kSize> {
    return launch_with_shared<Storage<T, kSize>>(attention_forward_mma<T, kSize>, blocks,
                                                 kThreads<kSize>, stream, problem);
  });
}

}  // namespace torch_ext::cuda::attention
