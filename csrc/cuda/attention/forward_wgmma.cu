// Attention forward with wgmma and TMA.
//
// A persistent block takes 128 queries of one head at a time. A producer warp loads them and the
// tiles of 128 keys that they see, running ahead into the next item. Each consumer warpgroup owns
// 64 queries, and does one tile's softmax while the tensor cores add the previous tile's values.
#include <algorithm>

#include "cuda/attention/launch.cuh"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/warpgroups.cuh"

#ifndef TORCH_EXT_TUNE_ATTENTION_FORWARD_KEYS
#define TORCH_EXT_TUNE_ATTENTION_FORWARD_KEYS 128  // sweep: 64
#endif
#ifndef TORCH_EXT_TUNE_ATTENTION_FORWARD_TAKES_TURNS
#define TORCH_EXT_TUNE_ATTENTION_FORWARD_TAKES_TURNS 0  // sweep: 1
#endif
// For heads of up to 64.
#ifndef TORCH_EXT_TUNE_ATTENTION_FORWARD_STAGES
#define TORCH_EXT_TUNE_ATTENTION_FORWARD_STAGES 2  // sweep: 3 4
#endif

namespace torch_ext::cuda::attention {

struct ForwardMaps {
  CUtensorMap query, key, value;
};

namespace {

constexpr int kQueries = 64 * kConsumers, kKeys = TORCH_EXT_TUNE_ATTENTION_FORWARD_KEYS;

// Makes the two consumers start their products in turn, so that one's softmax meets the other's
// products. Each waits at a barrier of its own, at which the other arrives.
class Baton {
 public:
  __device__ explicit Baton(int consumer) : consumer_(consumer) {
    if (consumer == 1) pass();
  }

  // The last pass is taken too, so that no barrier is left half full.
  __device__ ~Baton() {
    if (consumer_ == 0) take();
  }

  __device__ void take() const {
    if (kIsUsed) ptx::sync_threads(1 + consumer_, kConsumers * kWarpgroup);
  }

  __device__ void pass() const {
    if (kIsUsed) ptx::arrive_threads(2 - consumer_, kConsumers * kWarpgroup);
  }

 private:
  static constexpr bool kIsUsed = TORCH_EXT_TUNE_ATTENTION_FORWARD_TAKES_TURNS;

  const int consumer_;
};

struct QueryNote {
  Head head;
  int first;
  Work work;
};

struct alignas(8) KeyNote {
  int first;
  TileKind kind;
};

template <class T, int kSize>
struct Storage {
  static constexpr int kStages = kSize == 64 ? TORCH_EXT_TUNE_ATTENTION_FORWARD_STAGES : 2;

  Tile<T, kQueries, kSize> query[kStages];
  Tile<T, kKeys, kSize> key[kStages], value[kStages];
  NotedPipeline<QueryNote, kStages> queries;
  NotedPipeline<KeyNote, kStages> keys;
  Pipeline<kStages> values;

  __device__ void init_pipelines() {
    queries.init(kConsumerWarps);
    keys.init(kConsumerWarps);
    values.init(kConsumerWarps);
  }
};

__host__ __device__ int query_parts(const AttentionProblem& problem) {
  return (problem.queries + kQueries - 1) / kQueries;
}

template <class T, int kSize>
__device__ __forceinline__ void produce(Storage<T, kSize>& shared, const AttentionProblem& problem,
                                        const ForwardMaps& maps) {
  constexpr uint32_t kQueryBytes = Tile<T, kQueries, kSize>::kBytes,
                     kKeyBytes = Tile<T, kKeys, kSize>::kBytes;
  const uint32_t parts = query_parts(problem);
  uint32_t query_turn = 0, turn = 0;
  for_each_item(problem, problem.batch * problem.heads * parts, [&](uint32_t item) {
    const WorkItem work(item, problem.heads, parts);
    const auto [batch, head] = work.head;
    // Under a causal mask the last queries have the most work, so they start first.
    const int first_query = (parts - 1 - work.part) * kQueries,
              key_head = work.head.key_head(problem);
    auto tiles = walk_keys<kQueries, kKeys>(problem, work.head, first_query);
    const bool has_tiles = tiles.next();
    if (lane() == 0) {
      const QueryNote note{work.head, first_query, has_tiles ? Work::Tiles : Work::NoTiles};
      ptx::Mbarrier& barrier =
          shared.queries.produce(query_turn, has_tiles ? kQueryBytes : 0, note);
      if (has_tiles)
        shared.query[query_turn % shared.kStages].tma_load(maps.query, barrier, 0, first_query,
                                                           head, batch);
    }
    ++query_turn;
    if (!has_tiles) return;
    for_each_tile(tiles, turn, [&](int index, TileKind kind) {
      const int key = index * kKeys, stage = turn % shared.kStages;
      shared.key[stage].tma_load(maps.key, shared.keys.produce(turn, kKeyBytes, {key, kind}), 0,
                                 key, key_head, batch);
      shared.value[stage].tma_load(maps.value, shared.values.produce(turn, kKeyBytes), 0, key,
                                   key_head, batch);
    });
  });
  if (lane() == 0) shared.queries.produce(query_turn, 0, {.work = Work::Finished});
}

template <class T, int kSize>
__device__ __forceinline__ void consume(Storage<T, kSize>& shared, const AttentionProblem& problem,
                                        int warp) {
  const FragmentDropout dropout(problem.dropout);
  const Baton baton(warp / 4);
  for (uint32_t query_turn = 0, turn = 0;; ++query_turn) {
    const QueryNote& item = shared.queries.receive(query_turn);
    if (item.work == Work::Finished) return;
    const auto queries = [&] { return Queries{problem, item.head, item.first + 16 * warp}; };
    OnlineSoftmax<T, kSize, kKeys> softmax;
    Accumulator<kSize> out = {};
    Accumulator<kKeys> scores;
    LeftOperand<kKeys> weights;
    KeyNote keys;

    const auto start_next_scores = [&] {
      keys = shared.keys.receive(turn);
      baton.take();
      start_scores(scores, shared.query[query_turn % shared.kStages], warp / 4 * 64,
                   shared.key[turn % shared.kStages]);
    };
    const auto start_last_values = [&] {
      shared.values.wait(turn - 1);
      start_sums(out, weights, shared.value[(turn - 1) % shared.kStages]);
    };
    const auto finish_scores = [&]<int kPending> {
      baton.pass();
      const auto decisions = softmax.draw(dropout, queries(), keys.first);
      ptx::wgmma_wait<kPending>();
      ptx::pin(scores);
      shared.keys.release(turn);
      softmax.weigh(scores, queries(), keys.kind & ~kEndsItem, keys.first, dropout, decisions);
    };
    // Only the branch for dropout keeps ptxas from hoisting this wait above the exponentials.
    const auto finish_values = [&] {
      ptx::wgmma_wait();
      ptx::pin(out);
      ptx::pin(weights);
      shared.values.release(turn - 1);
    };

    if (item.work == Work::Tiles) {
      start_next_scores();
      finish_scores.template operator()<0>();
      narrow<T>(scores, weights);
      for (++turn; (keys.kind & kEndsItem) == 0; ++turn) {
        start_next_scores();
        start_last_values();
        finish_scores.template operator()<1>();
        finish_values();
        softmax.rescale(out);
        narrow<T>(scores, weights);
      }
      start_last_values();
      finish_values();
    }
    const Queries finished = queries();
    shared.queries.release(query_turn);
    softmax.finish(out, finished);
  }
}

}  // namespace

template <class T, int kSize>
__global__ __launch_bounds__(kSpecialisedThreads, 1) void attention_forward_wgmma(
    const __grid_constant__ AttentionProblem problem, const __grid_constant__ ForwardMaps maps) {
#if TORCH_EXT_HAS_WGMMA
  auto& shared = shared_storage<Storage<T, kSize>>();
  specialise<kProducerRegisters<kSize>>(
      shared, [&] { produce(shared, problem, maps); },
      [&](int warp) { consume(shared, problem, warp); });
#else
  __trap();
#endif
}

Status forward_with_wgmma(const AttentionProblem& problem, Stream stream) {
  ForwardMaps maps;
  TORCH_EXT_RETURN_IF_ERROR(
      encode_map(maps.query, problem, problem.query, problem.heads, problem.queries, kQueries));
  TORCH_EXT_RETURN_IF_ERROR(
      encode_map(maps.key, problem, problem.key, problem.key_heads, problem.keys, kKeys));
  TORCH_EXT_RETURN_IF_ERROR(
      encode_map(maps.value, problem, problem.value, problem.key_heads, problem.keys, kKeys));
  const int blocks =
      std::min(problem.multiprocessors, problem.batch * problem.heads * query_parts(problem));
  return dispatch_tiles(problem, [&]<class T, int kSize> {
    return launch_with_shared<Storage<T, kSize>>(attention_forward_wgmma<T, kSize>, blocks,
                                                 kSpecialisedThreads, stream, problem, maps);
  });
}

}  // namespace torch_ext::cuda::attention
