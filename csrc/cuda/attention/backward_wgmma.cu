// Attention backward with wgmma and TMA.
//
// A persistent block takes 128 keys at a time, 64 to each consumer warpgroup, and a producer warp
// feeds it the tiles of 64 queries that see them. The scores are formed transposed, so P and dS are
// left operands of dV and dK as they lie in registers. Only dQ needs both warpgroups' keys: dS
// passes through shared memory, and the product is added to fp32 sums in L2.
#include <algorithm>

#include "cuda/attention/gradients.cuh"
#include "cuda/attention/launch.cuh"
#include "cuda/attention/warpgroups.cuh"

// For heads of up to 64.
#ifndef TORCH_EXT_TUNE_ATTENTION_BACKWARD_STAGES
#define TORCH_EXT_TUNE_ATTENTION_BACKWARD_STAGES 2  // sweep: 3 4
#endif

namespace torch_ext::cuda::attention {

struct BackwardMaps {
  CUtensorMap query, key, value, grad_out;
};

namespace {

constexpr int kKeys = 64 * kConsumers;

struct alignas(16) KeyNote {
  Head head;
  int first;
  Work work;
};

struct QueryNote {
  QueryTile tile;
  TileKind kind;
  float* sums;
};

template <class T, int kSize>
struct Storage {
  static constexpr int kStages = kSize == 64 ? TORCH_EXT_TUNE_ATTENTION_BACKWARD_STAGES : 2;
  static constexpr int kKeyStages = kSize == 64 ? 2 : 1;

  Tile<T, kKeys, kSize> key[kKeyStages], value[kKeyStages];
  Tile<T, kTileQueries, kSize> query[kStages], grad_out[kStages];
  Tile<T, kKeys, kTileQueries> grad_scores[2];  // one warpgroup may be a tile ahead
  QueryTerms terms[kStages];
  NotedPipeline<KeyNote, kKeyStages> keys;
  NotedPipeline<QueryNote, kStages> queries;

  __device__ void init_pipelines() {
    keys.init(kConsumerWarps);
    queries.init(kConsumerWarps);
  }

  __device__ void load_keys(uint32_t turn, const BackwardMaps& maps, const KeyNote& note) {
    const bool has_tiles = note.work == Work::Tiles;
    ptx::Mbarrier& barrier = keys.produce(turn, has_tiles ? 2 * key[0].kBytes : 0, note);
    if (!has_tiles) return;
    const auto [batch, head] = note.head;
    key[keys.stage(turn)].tma_load(maps.key, barrier, 0, note.first, head, batch);
    value[keys.stage(turn)].tma_load(maps.value, barrier, 0, note.first, head, batch);
  }

  __device__ void load_queries(uint32_t turn, const AttentionBackward& params,
                               const BackwardMaps& maps, const QueryNote& note) {
    const uint32_t stage = queries.stage(turn);
    const auto [batch, head] = note.tile.head;
    ptx::Mbarrier& barrier = queries.produce(turn, 2 * query[0].kBytes + sizeof(QueryTerms), note);
    query[stage].tma_load(maps.query, barrier, 0, note.tile.first_query(), head, batch);
    grad_out[stage].tma_load(maps.grad_out, barrier, 0, note.tile.first_query(), head, batch);
    ptx::load_bytes(ptx::shared_address(&terms[stage]), params.terms + note.tile.position(params),
                    sizeof(QueryTerms), barrier);
  }
};

template <class T, int kSize>
__device__ __forceinline__ void produce(Storage<T, kSize>& shared, const AttentionBackward& params,
                                        const BackwardMaps& maps) {
  const AttentionProblem& problem = params.problem;
  const uint32_t parts = key_parts<kKeys>(params);
  uint32_t key_turn = 0, turn = 0;
  for_each_item(problem, problem.batch * problem.key_heads * parts, [&](uint32_t item) {
    const WorkItem work(item, problem.key_heads, parts);
    for (int key = work.part * kKeys; key < problem.keys; key += parts * kKeys, ++key_turn) {
      auto tiles = walk_queries<kKeys>(params, work.head, key);
      const bool has_tiles = tiles.next();
      if (lane() == 0)
        shared.load_keys(key_turn, maps, {work.head, key, has_tiles ? Work::Tiles : Work::NoTiles});
      if (!has_tiles) continue;
      for_each_tile(tiles, turn, [&](int index, TileKind kind) {
        const QueryTile tile = QueryTile::at(params, work.head, index);
        shared.load_queries(
            turn, params, maps,
            {tile, kind, QuerySums<kSize>::of(params, work.part, tile.position(params)).first});
      });
    }
  });
  if (lane() == 0) shared.keys.produce(key_turn, 0, {.work = Work::Finished});
}

// One panel of a tile's dQ = dS K, for 16 queries to a warp.
template <class T, int kSize>
__device__ __forceinline__ void add_grad_query(const QuerySums<kSize>& sums,
                                               const Tile<T, kKeys, kTileQueries>& grad_scores,
                                               const Tile<T, kKeys, kSize>& key, int row, int col) {
  Accumulator<kPanelCols> product;
  ptx::pin(product);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kKeys; k += 16) {
    ptx::wgmma<T>(product, grad_scores.template operand<true>(k, 0),
                  key.template operand<true>(k, col), k > 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait();
  ptx::pin(product);
  sums.add(product, row, col);
}

// A warp's part of one tile of queries. Returns whether more follow for these keys.
template <class T, int kSize>
__device__ __forceinline__ bool consume_tile(Storage<T, kSize>& shared,
                                             const AttentionBackward& params,
                                             const FragmentDropout& dropout, int warp, int key,
                                             uint32_t key_stage, uint32_t turn,
                                             Accumulator<kSize>& grad_key,
                                             Accumulator<kSize>& grad_value) {
  const AttentionProblem& problem = params.problem;
  const int consumer = warp / 4;
  const uint32_t stage = shared.queries.stage(turn);
  const QueryNote& note = shared.queries.receive(turn);

  // Dropout's decisions, while both products are on the tensor cores; then P and dS.
  Accumulator<kTileQueries> p, grad;
  start_scores(p, shared.key[key_stage], 64 * consumer, shared.query[stage]);
  start_scores(grad, shared.value[key_stage], 64 * consumer, shared.grad_out[stage]);
  const uint32_t drawn = draw(dropout, problem, note.tile, key);
  ptx::wgmma_wait<1>();
  ptx::pin(p);
  to_probabilities<T, kSize>(p, 0, problem, shared.terms[stage], note.tile, note.kind & ~kEndsItem,
                             key);
  ptx::wgmma_wait();
  ptx::pin(grad);
  LeftOperand<kTileQueries> dropped, grad_scores;
  to_score_gradients<T>(p, grad, 0, shared.terms[stage], note.kind & ~kEndsItem, dropout, drawn,
                        dropped);
  add_grad_mask(grad, 0, params, note.tile, key);
  narrow<T>(grad, grad_scores);

  // dV and dK, while dS goes to shared memory.
  start_sums(grad_value, dropped, shared.grad_out[stage]);
  auto& exchanged = shared.grad_scores[turn % 2];
  share_rows(exchanged, grad_scores, 16 * warp, 0);
  start_sums(grad_key, grad_scores, shared.query[stage]);

  // Each warpgroup takes a panel of dQ. Where there is one they take turns, and the other goes on,
  // so that its softmax meets this one's products.
  const int col = (consumer + turn) % kConsumers * kPanelCols;
  const uint32_t barrier = 1 + turn % 2;
  ptx::fence_async_proxy();  // for dS, and for the terms, which TMA will overwrite
  if (col < kSize) {
    ptx::sync_threads(barrier, kConsumers * kWarpgroup);
  } else {
    ptx::arrive_threads(barrier, kConsumers * kWarpgroup);
    ptx::sync_threads(3 + consumer, kWarpgroup);  // all its warps have read the other dS
  }
  const QuerySums<kSize> sums{note.sums};
  const bool has_more = (note.kind & kEndsItem) == 0;
  ptx::wgmma_wait();
  ptx::pin(grad_key);
  ptx::pin(grad_value);
  ptx::pin(dropped);
  ptx::pin(grad_scores);
  shared.queries.release(turn);
  if (col < kSize) add_grad_query(sums, exchanged, shared.key[key_stage], warp % 4 * 16, col);
  return has_more;
}

template <class T, int kSize>
__device__ __forceinline__ void consume(Storage<T, kSize>& shared, const AttentionBackward& params,
                                        int warp) {
  const FragmentDropout dropout(params.problem.dropout);
  for (uint32_t key_turn = 0, turn = 0;; ++key_turn) {
    const KeyNote& note = shared.keys.receive(key_turn);
    if (note.work == Work::Finished) return;
    Accumulator<kSize> grad_key = {}, grad_value = {};
    for (bool has_more = note.work == Work::Tiles; has_more; ++turn) {
      has_more = consume_tile(shared, params, dropout, warp, note.first + 16 * warp,
                              shared.keys.stage(key_turn), turn, grad_key, grad_value);
    }
    const KeyNote finished = note;
    shared.keys.release(key_turn);
    store_key_gradients<T>(grad_key, grad_value, params, finished.head, finished.first + 16 * warp);
  }
}

}  // namespace

template <class T, int kSize>
__global__ __launch_bounds__(kSpecialisedThreads, 1) void attention_backward_wgmma(
    const __grid_constant__ AttentionBackward params, const __grid_constant__ BackwardMaps maps) {
#if TORCH_EXT_HAS_WGMMA
  auto& shared = shared_storage<Storage<T, kSize>>();
  specialise<kProducerRegisters<kSize>>(
      shared, [&] { produce(shared, params, maps); },
      [&](int warp) { consume(shared, params, warp); });
#else
  __trap();
#endif
}

Status backward_with_wgmma(const AttentionBackward& params, Stream stream) {
  const AttentionProblem& problem = params.problem;
  BackwardMaps maps;
  TORCH_EXT_RETURN_IF_ERROR(
      encode_map(maps.query, problem, problem.query, problem.heads, problem.queries, kTileQueries));
  TORCH_EXT_RETURN_IF_ERROR(encode_map(maps.grad_out, problem, params.grad_out, problem.heads,
                                       problem.queries, kTileQueries));
  TORCH_EXT_RETURN_IF_ERROR(
      encode_map(maps.key, problem, problem.key, problem.key_heads, problem.keys, kKeys));
  TORCH_EXT_RETURN_IF_ERROR(
      encode_map(maps.value, problem, problem.value, problem.key_heads, problem.keys, kKeys));
  const int blocks = std::min(problem.multiprocessors,
                              problem.batch * problem.key_heads * key_parts<kKeys>(params));
  return dispatch_tiles(problem, [&]<class T, int kSize> {
    return launch_with_shared<Storage<T, kSize>>(attention_backward_wgmma<T, kSize>, blocks,
                                                 kSpecialisedThreads, stream, params, maps);
  });
}

}  // namespace torch_ext::cuda::attention
