// Attention forward with mma.sync, after FlashAttention-2: O = softmax(Q K^T) V.
//
// A CTA owns one tile of a head's queries, split among its warps by rows. It loops over the key
// tiles that they see, and copies the next K and V while it works on one. Scores never leave a
// warp's registers. Q is read and O written once; K and V are read once per CTA, mostly from L2.
#include "cuda/attention/launch.cuh"
#include "cuda/attention/mma_common.cuh"
#include "cuda/attention/online_softmax.cuh"

namespace torch_ext::cuda::attention {
namespace {

template <int kHeadDim>
using TilesFor = AttentionTiles<AttentionPass::Forward, MatrixUnit::MmaSync, kHeadDim>;

template <int kHeadDim>
constexpr int kThreads = TilesFor<kHeadDim>::kWarps* kWarp;

template <class T, int kHeadDim>
struct Storage {
  using Tiles = TilesFor<kHeadDim>;
  static_assert(Tiles::kQueryStages == 1 && Tiles::kKeyStages == 2);

  Tile<T, Tiles::kQueries, kHeadDim> query;
  Tile<T, Tiles::kKeys, kHeadDim> key[Tiles::kKeyStages], value[Tiles::kKeyStages];
};

}  // namespace

template <class T, int kHeadDim>
__global__ __launch_bounds__(kThreads<kHeadDim>) void attention_forward_mma(
    const __grid_constant__ AttentionProblem problem) {
#if TORCH_EXT_HAS_MMA
  using Tiles = TilesFor<kHeadDim>;
  // A warp's fragments of 16 queries share its loads of K and V.
  constexpr int kKeys = Tiles::kKeys, kFragments = Tiles::kWarpRows / 16;
  auto& shared = shared_storage<Storage<T, kHeadDim>>();
  if (blockIdx.x >= WorkTile::count(problem.query_tiles, problem.heads)) return;
  const auto work = ForwardWork<Tiles>::at(problem, blockIdx.x);
  const Head head{work.item, work.head}, key_head{work.item, work.head / problem.group_size};
  const int row = warp() * Tiles::kWarpRows;

  auto tiles = visible_key_tiles<Tiles>(problem, head, work.first_query);
  const auto copy_next = [&](int stage) {
    if (!tiles.next()) return false;
    copy_keys<kThreads<kHeadDim>>(shared.key[stage], shared.value[stage], problem, key_head,
                                  tiles.index * kKeys);
    return true;
  };
  bool has_tile = copy_next(0);
  if (has_tile) {
    copy_rows<kThreads<kHeadDim>>(shared.query, problem.query, work.item.queries, head,
                                  work.first_query);
  }

  const FragmentDropout dropout(problem.dropout);
  OnlineSoftmax<T, Tiles> softmax[kFragments];
  Accumulator<kHeadDim> out[kFragments] = {};
  const auto queries_of = [&](int fragment) {
    return WarpQueries{problem, head, work.first_query + row + 16 * fragment};
  };

  for (int stage = 0; has_tile; stage ^= 1) {
    const int key = tiles.index * kKeys;
    const TileKind kind = tiles.kind;
    ptx::commit_copies();
    ptx::wait_for_copies();
    __syncthreads();  // this stage has arrived, and every warp has read the other
    has_tile = copy_next(stage ^ 1);
    if (work.first_query + row >= work.item.queries.length) continue;

    // S = Q K^T, a softmax step, and O += P V.
    Accumulator<kKeys> scores[kFragments] = {};
    warp_gemm<T, kHeadDim, Major::K>(scores, from_shared(shared.query, row), shared.key[stage]);
    OperandA<kKeys> p[kFragments];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      softmax[f].step(scores[f], queries_of(f), kind, key, dropout,
                      softmax[f].draw(dropout, queries_of(f), key));
      softmax[f].rescale(out[f]);
      narrow<T>(scores[f], p[f]);
    }
    warp_gemm<T, kKeys, Major::MN>(out, from_registers(p), shared.value[stage]);
  }

#pragma unroll
  for (int f = 0; f < kFragments; ++f) softmax[f].epilogue(out[f], queries_of(f));
#else
  __trap();
#endif
}

Status forward_with_mma(AttentionProblem problem, Stream stream) {
  return dispatch_tiles(problem, [&]<class T, int kHeadDim>() -> Status {
    TORCH_EXT_RETURN_IF_ERROR(prepare_forward(problem, TilesFor<kHeadDim>::kQueries, stream));
    return launch_with_shared<Storage<T, kHeadDim>>(
        attention_forward_mma<T, kHeadDim>, problem.query_tiles.max_work_tiles(problem.heads),
        kThreads<kHeadDim>, stream, problem);
  });
}

}  // namespace torch_ext::cuda::attention
