// Attention backward with mma.sync, after FlashAttention-2. gradients.cuh has the formulas.
//
// A CTA owns one tile of keys, 16 to a warp, and loops over the query tiles that see it. It
// computes S transposed, so that P and dS are the A operands of dV and dK as they lie in registers.
// Only dQ needs all the CTA's keys: dS passes through shared memory, and dS K is added to an fp32
// accumulator in global memory.
#include "cuda/attention/gradients.cuh"
#include "cuda/attention/launch.cuh"
#include "cuda/attention/mma_common.cuh"

namespace torch_ext::cuda::attention {
namespace {

template <int kHeadDim>
using TilesFor = AttentionTiles<AttentionPass::Backward, MatrixUnit::MmaSync, kHeadDim>;

template <class T, int kHeadDim>
struct Storage {
  using Tiles = TilesFor<kHeadDim>;
  static constexpr int kStages = Tiles::kQueryStages, kThreads = Tiles::kWarps * kWarp;
  static_assert(kStages <= 2 && Tiles::kKeyStages == 1 && Tiles::kWarpRows == 16);

  Tile<T, Tiles::kKeys, kHeadDim> key, value;
  Tile<T, Tiles::kQueries, kHeadDim> query[kStages], grad_out[kStages];
  Tile<T, Tiles::kKeys, Tiles::kQueries> grad_scores;
  QueryTerms terms[kStages];
  BackwardWork work;

  __device__ __forceinline__ void copy_queries(int stage, const AttentionBackward& params,
                                               const QueryTile& tile) {
    const AttentionProblem& problem = params.problem;
    const int first = tile.first_query();
    copy_rows<kThreads>(query[stage], problem.query, work.item.queries, tile.head, first);
    copy_rows<kThreads>(grad_out[stage], params.grad_out, work.item.queries, tile.head, first);
    if (threadIdx.x < sizeof(QueryTerms) / 16) {
      const auto* source = reinterpret_cast<const uint4*>(params.terms + work.scratch_index(tile));
      ptx::copy_async(ptx::shared_address(&terms[stage]) + 16 * threadIdx.x, source + threadIdx.x);
    }
  }

  // dQ += dS K, in two halves of the columns. Four warps take 16 queries each; where there are
  // eight, each four take one half.
  __device__ __forceinline__ void add_grad_query(const GradQueryAccum<kHeadDim>& accum,
                                                 uint32_t warp) const {
    constexpr int kCols = kHeadDim / 2, kHalvesAtOnce = Tiles::kWarps / 4;
    const int row = warp % 4 * 16;
#pragma unroll 1
    for (uint32_t col = warp / 4 * kCols; col < kHeadDim; col += kHalvesAtOnce * kCols) {
      Accumulator<kCols> product[1] = {};
      warp_gemm<T, Tiles::kKeys, Major::MN>(product, from_shared<Major::MN>(grad_scores, row), key,
                                            col);
      accum.add(product[0], row, col);
    }
  }
};

template <class T, int kHeadDim>
__device__ __forceinline__ void run_key_tile(const AttentionBackward& params) {
  using Tiles = TilesFor<kHeadDim>;
  using Shared = Storage<T, kHeadDim>;
  auto& shared = shared_storage<Shared>();
  const AttentionProblem& problem = params.problem;
  const BackwardWork& work = shared.work;
  const int own_warp = warp(), row = own_warp * 16, key = work.first_key + row;

  auto tiles = visible_query_tiles<Tiles>(problem, work);
  const auto copy_next = [&](int stage) {
    if (!tiles.next()) return false;
    shared.copy_queries(stage, params, work.query_tile(problem, tiles.index));
    return true;
  };
  bool has_tile = copy_next(0);
  if (has_tile)
    copy_keys<Shared::kThreads>(shared.key, shared.value, problem, {work.item, work.key_head},
                                work.first_key);

  Accumulator<kHeadDim> grad_key[1] = {}, grad_value[1] = {};
  for (int stage = 0; has_tile; stage = (stage + 1) % Shared::kStages) {
    const QueryTile tile = work.query_tile(problem, tiles.index);
    const TileKind kind = tiles.kind;
    ptx::commit_copies();
    ptx::wait_for_copies();
    __syncthreads();  // this stage has arrived, and every warp has read the last dS
    if constexpr (Shared::kStages == 2) has_tile = copy_next(stage ^ 1);

    // The seed is read anew for each tile, or Philox's round keys would stay in registers.
    const FragmentDropout dropout(problem.dropout);
    const uint32_t keep = draw(dropout, problem, tile, key);

    constexpr int kQueries = Tiles::kSubTileQueries;
#pragma unroll 1
    for (uint32_t first = 0; first < Tiles::kQueries; first += kQueries) {
      // P from K Q^T, and dS from dP = V dO^T.
      Accumulator<kQueries> p[1] = {}, grad[1] = {};
      warp_gemm<T, kHeadDim, Major::K>(p, from_shared(shared.key, row), shared.query[stage], first);
      to_probabilities<T, Tiles>(p[0], first, problem, shared.terms[stage], tile, kind, key);
      warp_gemm<T, kHeadDim, Major::K>(grad, from_shared(shared.value, row), shared.grad_out[stage],
                                       first);
      OperandA<kQueries> dropped[1], grad_scores[1];
      to_score_gradients<T>(p[0], grad[0], first, shared.terms[stage], kind, dropout, keep,
                            dropped[0]);
      add_grad_mask(grad[0], first, params, tile, key);
      narrow<T>(grad[0], grad_scores[0]);
      store_grad_scores(shared.grad_scores, grad_scores[0], row, first);

      // dV += P^T dO, and dK += dS^T Q.
      warp_gemm<T, kQueries, Major::MN>(grad_value, from_registers(dropped), shared.grad_out[stage],
                                        0, first);
      warp_gemm<T, kQueries, Major::MN>(grad_key, from_registers(grad_scores), shared.query[stage],
                                        0, first);
    }

    __syncthreads();  // dS is complete, and every warp has read the stage
    if constexpr (Shared::kStages == 1) has_tile = copy_next(0);
    shared.add_grad_query(
        GradQueryAccum<kHeadDim>::of(params, work.split, work.scratch_index(tile)), own_warp);
  }
  store_key_gradients<T>(grad_key[0], grad_value[0], params, {work.item, work.key_head}, key);
}

}  // namespace

template <class T, int kHeadDim>
__global__ __launch_bounds__(Storage<T, kHeadDim>::kThreads) void attention_backward_mma(
    const __grid_constant__ AttentionBackward params, int first_key) {
#if TORCH_EXT_HAS_MMA
  using Tiles = TilesFor<kHeadDim>;
  const AttentionProblem& problem = params.problem;
  if (blockIdx.x >= WorkTile::count(params.key_parts, problem.key_heads)) return;
  const WorkTile work = WorkTile::at(problem, params.key_parts, problem.key_heads, blockIdx.x);
  const int key = first_key + work.part * Tiles::kKeys;
  if (key >= work.item.keys.length) return;
  if (threadIdx.x == 0)
    shared_storage<Storage<T, kHeadDim>>().work = BackwardWork::of<Tiles>(problem, work, key);
  __syncthreads();
  run_key_tile<T, kHeadDim>(params);
#else
  __trap();
#endif
}

Status backward_with_mma(AttentionBackward params, Stream stream) {
  const AttentionProblem& problem = params.problem;
  return dispatch_tiles(problem, [&]<class T, int kHeadDim>() -> Status {
    using Tiles = TilesFor<kHeadDim>;
    using Shared = Storage<T, kHeadDim>;
    TORCH_EXT_RETURN_IF_ERROR(prepare_backward(params, Tiles::kKeys, stream));
    int ctas = params.key_parts.max_work_tiles(problem.key_heads);
    // A split takes its key tiles in successive launches, since the kernel has no registers left
    // for such a loop. Without splits there is one launch.
    int key = 0;
    do {
      const auto kernel = attention_backward_mma<T, kHeadDim>;
      TORCH_EXT_RETURN_IF_ERROR(
          launch_with_shared<Shared>(kernel, ctas, Shared::kThreads, stream, params, key));
      key += params.key_parts.max_parts * Tiles::kKeys;
      // Later launches need only the sequences' parts, which attention_plan lists first. The first
      // launch has zeroed dK and dV past the last offset.
      ctas = std::min<int64_t>(
          ctas, int64_t{problem.sequences.count} * params.splits * problem.key_heads);
    } while (ctas > 0 && key < problem.sequences.max_keys);
    return cudaSuccess;
  });
}

}  // namespace torch_ext::cuda::attention
