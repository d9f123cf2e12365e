// Attention forward with wgmma and TMA, after FlashAttention-3: O = softmax(Q K^T) V.
//
// A persistent CTA takes one tile of a head's queries at a time. The producer warp loads it and the
// key tiles that it sees, and runs ahead into the next work tile. Each consumer warpgroup owns 64
// of the queries, and overlaps one key tile's softmax with the previous tile's P V.
#include "cuda/attention/launch.cuh"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/wgmma_common.cuh"

namespace torch_ext::cuda::attention {
namespace {

template <int kHeadDim>
using TilesFor = AttentionTiles<AttentionPass::Forward, MatrixUnit::Wgmma, kHeadDim>;

struct alignas(8) KeyMetadata {
  int first_key;
  TileKind kind;
};

// The pipeline of Q advances once for each work tile. Those of K and V advance together, once for
// each key tile, but K is released sooner.
template <class T, int kHeadDim>
struct Storage {
  using Tiles = TilesFor<kHeadDim>;
  static_assert(Tiles::kWarps == kConsumerWarps && Tiles::kWarpRows == 16);

  Tile<T, Tiles::kQueries, kHeadDim> query[Tiles::kQueryStages];
  Tile<T, Tiles::kKeys, kHeadDim> key[Tiles::kKeyStages], value[Tiles::kKeyStages];
  MetadataPipeline<WorkMetadata, Tiles::kQueryStages> queries;
  MetadataPipeline<KeyMetadata, Tiles::kKeyStages> keys;
  Pipeline<Tiles::kKeyStages> values;
  PingPongBarrier ping_pong;

  __device__ void init_barriers() {
    queries.init(kConsumerWarps);
    keys.init(kConsumerWarps);
    values.init(kConsumerWarps);
    if (Tiles::kPingPong) ping_pong.init();
  }
};

template <class T, int kHeadDim>
__device__ __forceinline__ void produce(Storage<T, kHeadDim>& shared,
                                        const AttentionProblem& problem, const OperandMaps& maps) {
  using Tiles = TilesFor<kHeadDim>;
  constexpr uint32_t kQueryBytes = sizeof(shared.query[0]), kKeyBytes = sizeof(shared.key[0]);
  uint32_t query_step = 0, step = 0;

  const auto load_queries = [&](const WorkMetadata& work) {
    const bool has_tiles = work.state == WorkState::HasTiles;
    ptx::Mbarrier& barrier = shared.queries.acquire(query_step, has_tiles ? kQueryBytes : 0, work);
    if (!has_tiles) return;
    load_rows(shared.query[shared.queries.stage(query_step)], maps.query, barrier, problem,
              work.item.queries, work.head(), work.first_row);
  };
  const uint32_t work_tiles = WorkTile::count(problem.query_tiles, problem.heads);
  TileScheduler{problem.tiles_claimed}.for_each(work_tiles, [&](uint32_t index) {
    const auto work = ForwardWork<Tiles>::at(problem, index);
    const Head head{work.item, work.head}, key_head{work.item, work.head / problem.group_size};
    const auto load_keys = [&](int tile, TileKind kind) {
      const int key = tile * Tiles::kKeys, stage = shared.keys.stage(step);
      load_rows(shared.key[stage], maps.key, shared.keys.acquire(step, kKeyBytes, {key, kind}),
                problem, work.item.keys, key_head, key);
      load_rows(shared.value[stage], maps.value, shared.values.acquire(step, kKeyBytes), problem,
                work.item.keys, key_head, key);
    };
    produce_work_tile(head, work.first_query,
                      visible_key_tiles<Tiles>(problem, head, work.first_query), step, load_queries,
                      load_keys);
    ++query_step;
  });
  if (lane() == 0) load_queries({.state = WorkState::Finished});
}

template <class T, int kHeadDim>
__device__ __forceinline__ void consume(Storage<T, kHeadDim>& shared,
                                        const AttentionProblem& problem, int warp) {
  using Tiles = TilesFor<kHeadDim>;
  const int consumer = warp / kWarpgroupWarps;
  const FragmentDropout dropout(problem.dropout);
  for (uint32_t query_step = 0, step = 0;; ++query_step) {
    const WorkMetadata& work = shared.queries.wait(query_step);
    if (work.state == WorkState::Finished) return;
    // Read from shared memory at each use, which spares registers.
    const auto queries = [&] {
      return WarpQueries{problem, work.head(), work.first_row + 16 * warp};
    };
    OnlineSoftmax<T, Tiles> softmax;
    Accumulator<kHeadDim> out = {};
    Accumulator<Tiles::kKeys> scores;
    OperandA<Tiles::kKeys> p;
    KeyMetadata keys;

    // S = Q K^T for this step's keys.
    const auto start_scores = [&] {
      keys = shared.keys.wait(step);
      if (Tiles::kPingPong) shared.ping_pong.begin(consumer, kConsumers * step + consumer);
      start_gemm<kHeadDim>(scores, shared.query[shared.queries.stage(query_step)],
                           shared.key[shared.keys.stage(step)], consumer * kWgmmaRows);
    };
    // O += P V for the previous step's keys.
    const auto start_values = [&] {
      shared.values.wait(step - 1);
      start_accumulating(out, p, shared.value[shared.values.stage(step - 1)]);
    };
    // Waits for S, while kPending later GEMMs run on, and turns it into P.
    const auto softmax_step = [&]<int kPending> {
      if (Tiles::kPingPong) shared.ping_pong.end(consumer);
      const auto keep = softmax.draw(dropout, queries(), keys.first_key);
      finish_wgmma_groups<kPending>(scores);
      shared.keys.release(step);
      softmax.step(scores, queries(), keys.kind & ~kIsLastTile, keys.first_key, dropout, keep);
    };
    // ptxas would hoist this wait above the exponentials and lose the overlap. The branch for
    // dropout in the softmax step prevents that.
    const auto finish_values = [&] {
      finish_wgmma_groups(out, p);
      shared.values.release(step - 1);
    };

    if (work.state == WorkState::HasTiles) {
      start_scores();
      softmax_step.template operator()<0>();
      narrow<T>(scores, p);
      for (++step; (keys.kind & kIsLastTile) == 0; ++step) {
        start_scores();
        start_values();
        softmax_step.template operator()<1>();
        finish_values();
        softmax.rescale(out);
        narrow<T>(scores, p);
      }
      start_values();
      finish_values();
    }
    const WorkMetadata finished = work;  // before the producer may overwrite it
    shared.queries.release(query_step);
    softmax.epilogue(out, {problem, finished.head(), finished.first_row + 16 * warp});
  }
}

}  // namespace

template <class T, int kHeadDim>
__global__ __launch_bounds__(kSpecialisedThreads, 1) void attention_forward_wgmma(
    const __grid_constant__ AttentionProblem problem, const __grid_constant__ OperandMaps maps) {
#if TORCH_EXT_HAS_WGMMA
  specialise<Storage<T, kHeadDim>, TilesFor<kHeadDim>::kProducerRegisters>(
      [&](auto& shared) { produce(shared, problem, maps); },
      [&](auto& shared, int warp) { consume(shared, problem, warp); });
#else
  __trap();
#endif
}

Status forward_with_wgmma(AttentionProblem problem, Stream stream) {
  return dispatch_tiles(problem, [&]<class T, int kHeadDim>() -> Status {
    using Tiles = TilesFor<kHeadDim>;
    TORCH_EXT_RETURN_IF_ERROR(prepare_forward(problem, Tiles::kQueries, stream));
    OperandMaps maps;
    TORCH_EXT_RETURN_IF_ERROR(maps.encode<Tiles>(problem));
    return launch_specialised<Storage<T, kHeadDim>>(
        attention_forward_wgmma<T, kHeadDim>, problem.query_tiles.max_work_tiles(problem.heads),
        problem.multiprocessors, stream, problem, maps);
  });
}

}  // namespace torch_ext::cuda::attention
