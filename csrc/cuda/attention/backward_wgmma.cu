// Attention backward with wgmma and TMA, after FlashAttention-3. gradients.cuh has the formulas.
//
// A persistent CTA takes one tile of keys at a time, 64 to each consumer warpgroup, and the
// producer warp feeds it the query tiles that see them. S is computed transposed, so that P and dS
// are the A operands of dV and dK as they lie in registers. Only dQ needs both warpgroups' keys: dS
// passes through shared memory, and dS K is added to an fp32 accumulator in global memory.
#include "cuda/attention/gradients.cuh"
#include "cuda/attention/launch.cuh"
#include "cuda/attention/wgmma_common.cuh"

namespace torch_ext::cuda::attention {

struct BackwardMaps : OperandMaps {
  CUtensorMap grad_out;
};

namespace {

template <int kHeadDim>
using TilesFor = AttentionTiles<AttentionPass::Backward, MatrixUnit::Wgmma, kHeadDim>;

struct QueryMetadata {
  int head, tile;
  TileKind kind;
  float* grad_query_accum;
};

// The pipeline of K and V advances once for each key tile, and that of Q, dO and the terms once for
// each query tile.
template <class T, int kHeadDim>
struct Storage {
  using Tiles = TilesFor<kHeadDim>;
  static_assert(Tiles::kWarps == kConsumerWarps && Tiles::kWarpRows == 16);

  Tile<T, Tiles::kKeys, kHeadDim> key[Tiles::kKeyStages], value[Tiles::kKeyStages];
  Tile<T, Tiles::kQueries, kHeadDim> query[Tiles::kQueryStages], grad_out[Tiles::kQueryStages];
  Tile<T, Tiles::kKeys, Tiles::kQueries> grad_scores[2];  // one warpgroup may be a step ahead
  QueryTerms terms[Tiles::kQueryStages];
  BackwardWork produced;  // only the producer uses it, and has too few registers to hold it
  MetadataPipeline<WorkMetadata, Tiles::kKeyStages> keys;
  MetadataPipeline<QueryMetadata, Tiles::kQueryStages> queries;

  __device__ void init_barriers() {
    keys.init(kConsumerWarps);
    queries.init(kConsumerWarps);
  }
};

template <class T, int kHeadDim>
__device__ __forceinline__ void produce(Storage<T, kHeadDim>& shared,
                                        const AttentionBackward& params, const BackwardMaps& maps) {
  using Tiles = TilesFor<kHeadDim>;
  constexpr uint32_t kKeyBytes = 2 * sizeof(shared.key[0]),
                     kQueryBytes = 2 * sizeof(shared.query[0]) + sizeof(QueryTerms);
  const AttentionProblem& problem = params.problem;
  const uint32_t work_tiles = WorkTile::count(params.key_parts, problem.key_heads);
  uint32_t key_step = 0, step = 0;

  const auto load_keys = [&](const WorkMetadata& work) {
    const bool has_tiles = work.state == WorkState::HasTiles;
    ptx::Mbarrier& barrier = shared.keys.acquire(key_step, has_tiles ? kKeyBytes : 0, work);
    if (!has_tiles) return;
    const uint32_t stage = shared.keys.stage(key_step);
    load_rows(shared.key[stage], maps.key, barrier, problem, work.item.keys, work.head(),
              work.first_row);
    load_rows(shared.value[stage], maps.value, barrier, problem, work.item.keys, work.head(),
              work.first_row);
  };
  const BackwardWork& work = shared.produced;
  const auto load_queries = [&](int number, TileKind kind) {
    const QueryTile tile = work.query_tile(problem, number);
    const int scratch_index = work.scratch_index(tile);
    const auto accum = GradQueryAccum<kHeadDim>::of(params, work.split, scratch_index);
    const uint32_t stage = shared.queries.stage(step);
    ptx::Mbarrier& barrier =
        shared.queries.acquire(step, kQueryBytes, {tile.head.index, tile.index, kind, accum.first});
    load_rows(shared.query[stage], maps.query, barrier, problem, work.item.queries, tile.head,
              tile.first_query());
    load_rows(shared.grad_out[stage], maps.grad_out, barrier, problem, work.item.queries, tile.head,
              tile.first_query());
    cccl::cp_async_bulk(cccl::space_cluster, cccl::space_global, &shared.terms[stage],
                        params.terms + scratch_index, sizeof(QueryTerms), barrier.handle());
  };
  TileScheduler{problem.tiles_claimed}.for_each(work_tiles, [&](uint32_t index) {
    const WorkTile claimed = WorkTile::at(problem, params.key_parts, problem.key_heads, index);
    const int key_stride = claimed.parts * Tiles::kKeys;
    if (lane() == 0)
      shared.produced = BackwardWork::of<Tiles>(problem, claimed, claimed.part * Tiles::kKeys);
    // Only a split has more than one tile of keys.
    for (bool has_more = true; has_more; ++key_step) {
      __syncwarp();
      produce_work_tile({work.item, work.key_head}, work.first_key,
                        visible_query_tiles<Tiles>(problem, work), step, load_keys, load_queries);
      const int next_key = work.first_key + key_stride;
      has_more = next_key < work.item.keys.length;
      __syncwarp();  // every lane has read `work`
      if (has_more && lane() == 0) shared.produced.template move_to<Tiles>(next_key);
    }
  });
  if (lane() == 0) load_keys({.state = WorkState::Finished});
}

// A consumer warp's part of one query tile. Returns whether more follow for these keys.
template <class T, int kHeadDim>
__device__ __forceinline__ bool consume_tile(Storage<T, kHeadDim>& shared,
                                             const AttentionBackward& params,
                                             const FragmentDropout& dropout, int warp,
                                             const Item<int>& item, int key, uint32_t key_stage,
                                             uint32_t step, Accumulator<kHeadDim>& grad_key,
                                             Accumulator<kHeadDim>& grad_value) {
  using Tiles = TilesFor<kHeadDim>;
  const AttentionProblem& problem = params.problem;
  const int consumer = warp / kWarpgroupWarps;
  const uint32_t stage = shared.queries.stage(step);
  const QueryMetadata& queries = shared.queries.wait(step);
  // Read from shared memory at each use, which spares registers.
  const auto tile = [&] { return QueryTile{{item, queries.head}, queries.tile}; };

  // P from K Q^T, and dS from dP = V dO^T. Dropout is drawn while both GEMMs run.
  Accumulator<Tiles::kQueries> p, grad;
  start_gemm<kHeadDim>(p, shared.key[key_stage], shared.query[stage], kWgmmaRows * consumer);
  start_gemm<kHeadDim>(grad, shared.value[key_stage], shared.grad_out[stage],
                       kWgmmaRows * consumer);
  const uint32_t keep = draw(dropout, problem, tile(), key);
  finish_wgmma_groups<1>(p);
  to_probabilities<T, Tiles>(p, 0, problem, shared.terms[stage], tile(),
                             queries.kind & ~kIsLastTile, key);
  finish_wgmma_groups(grad);
  OperandA<Tiles::kQueries> dropped, grad_scores;
  to_score_gradients<T>(p, grad, 0, shared.terms[stage], queries.kind & ~kIsLastTile, dropout, keep,
                        dropped);
  add_grad_mask(grad, 0, params, tile(), key);
  narrow<T>(grad, grad_scores);

  // dV += P^T dO and dK += dS^T Q, while dS goes to shared memory.
  start_accumulating(grad_value, dropped, shared.grad_out[stage]);
  auto& all_grad_scores = shared.grad_scores[step % 2];
  store_grad_scores(all_grad_scores, grad_scores, 16 * warp, 0);
  start_accumulating(grad_key, grad_scores, shared.query[stage]);

  // Each warpgroup computes a panel of dQ's columns, once both have stored their dS. Where dQ has
  // only one panel they alternate, and the other goes on: its softmax overlaps this one's GEMM.
  const int col = (consumer + step) % kConsumers * kPanelCols;
  const uint32_t stored_barrier = 1 + step % 2, own_barrier = 3 + consumer;
  // Orders our stores of dS before the wgmma that reads it, and our reads of the terms before the
  // TMA load that overwrites them.
  cccl::fence_proxy_async(cccl::space_shared);
  if (col < kHeadDim) {
    ptx::sync_threads(stored_barrier, kConsumers * kWarpgroup);
  } else {
    ptx::arrive_threads(stored_barrier, kConsumers * kWarpgroup);
    ptx::sync_threads(own_barrier, kWarpgroup);  // all its warps have read the previous step's dS
  }
  const GradQueryAccum<kHeadDim> accum{queries.grad_query_accum};
  const bool has_more = (queries.kind & kIsLastTile) == 0;
  finish_wgmma_groups(grad_key, grad_value, dropped, grad_scores);
  shared.queries.release(step);
  if (col < kHeadDim) {
    Accumulator<kPanelCols> grad_query;
    start_gemm<Tiles::kKeys, Major::MN>(grad_query, all_grad_scores, shared.key[key_stage], 0, col);
    finish_wgmma_groups(grad_query);
    accum.add(grad_query, warp % kWarpgroupWarps * 16, col);
  }
  return has_more;
}

template <class T, int kHeadDim>
__device__ __forceinline__ void consume(Storage<T, kHeadDim>& shared,
                                        const AttentionBackward& params, int warp) {
  const FragmentDropout dropout(params.problem.dropout);
  for (uint32_t key_step = 0, step = 0;; ++key_step) {
    const WorkMetadata& work = shared.keys.wait(key_step);
    if (work.state == WorkState::Finished) return;
    Accumulator<kHeadDim> grad_key = {}, grad_value = {};
    for (bool has_more = work.state == WorkState::HasTiles; has_more; ++step) {
      has_more = consume_tile(shared, params, dropout, warp, work.item, work.first_row + 16 * warp,
                              shared.keys.stage(key_step), step, grad_key, grad_value);
    }
    const WorkMetadata finished = work;  // before the producer may overwrite it
    shared.keys.release(key_step);
    store_key_gradients<T>(grad_key, grad_value, params, finished.head(),
                           finished.first_row + 16 * warp);
  }
}

}  // namespace

template <class T, int kHeadDim>
__global__ __launch_bounds__(kSpecialisedThreads, 1) void attention_backward_wgmma(
    const __grid_constant__ AttentionBackward params, const __grid_constant__ BackwardMaps maps) {
#if TORCH_EXT_HAS_WGMMA
  specialise<Storage<T, kHeadDim>, TilesFor<kHeadDim>::kProducerRegisters>(
      [&](auto& shared) { produce(shared, params, maps); },
      [&](auto& shared, int warp) { consume(shared, params, warp); });
#else
  __trap();
#endif
}

Status backward_with_wgmma(AttentionBackward params, Stream stream) {
  const AttentionProblem& problem = params.problem;
  return dispatch_tiles(problem, [&]<class T, int kHeadDim>() -> Status {
    using Tiles = TilesFor<kHeadDim>;
    TORCH_EXT_RETURN_IF_ERROR(prepare_backward(params, Tiles::kKeys, stream));
    BackwardMaps maps;
    TORCH_EXT_RETURN_IF_ERROR(maps.encode<Tiles>(problem));
    TORCH_EXT_RETURN_IF_ERROR(encode_head_map(maps.grad_out, problem, params.grad_out,
                                              problem.heads, problem.sequences.query_rows,
                                              Tiles::kQueries));
    const int work_tiles = params.key_parts.max_work_tiles(problem.key_heads);
    return launch_specialised<Storage<T, kHeadDim>>(attention_backward_wgmma<T, kHeadDim>,
                                                    work_tiles, problem.multiprocessors, stream,
                                                    params, maps);
  });
}

}  // namespace torch_ext::cuda::attention
