// Attention backward with mma.sync.
//
// A block owns a tile of keys, 16 to a warp, and walks the tiles of 64 queries that see it. It
// forms the transposed scores, so P and dS are left operands of dV and dK as they lie in registers.
// Only dQ needs all the block's keys: dS passes through shared memory, and the product is added to
// fp32 sums in L2.
#include "cuda/attention/gradients.cuh"
#include "cuda/attention/launch.cuh"
#include "cuda/attention/warp_product.cuh"

// For heads of up to 64.
#ifndef TORCH_EXT_TUNE_ATTENTION_MMA_BACKWARD_KEYS
#define TORCH_EXT_TUNE_ATTENTION_MMA_BACKWARD_KEYS 128  // sweep: 64
#endif

namespace torch_ext::cuda::attention {
namespace {

// Both shapes fit the 99 KB of the smaller GPUs.
template <class T, int kSize>
struct Storage {
  static constexpr int kKeys = kSize == 64 ? TORCH_EXT_TUNE_ATTENTION_MMA_BACKWARD_KEYS : 64;
  static constexpr int kStages = kSize == 64 ? 2 : 1;
  static constexpr int kThreads = kKeys / 16 * kWarp;

  Tile<T, kKeys, kSize> key, value;
  Tile<T, kTileQueries, kSize> query[kStages], grad_out[kStages];
  Tile<T, kKeys, kTileQueries> grad_scores;
  QueryTerms terms[kStages];

  __device__ __forceinline__ void copy_queries(int stage, const AttentionBackward& params,
                                               const QueryTile& tile) {
    const int first = tile.first_query(), length = params.problem.queries;
    copy_rows<kThreads>(query[stage], params.problem.query, tile.head, first, length);
    copy_rows<kThreads>(grad_out[stage], params.grad_out, tile.head, first, length);
    if (threadIdx.x < sizeof(QueryTerms) / 16) {
      const auto* source = reinterpret_cast<const uint4*>(params.terms + tile.position(params));
      ptx::copy_async(ptx::shared_address(&terms[stage]) + 16 * threadIdx.x, source + threadIdx.x);
    }
  }

  // Four warps take 16 queries each; where there are eight, they halve the columns too.
  __device__ __forceinline__ void add_grad_query(const QuerySums<kSize>& sums,
                                                 uint32_t warp) const {
    constexpr int kCols = kSize / 2, kColumnWarps = kThreads / kWarpgroup;
    const int row = warp % 4 * 16;
#pragma unroll 1
    for (uint32_t col = warp / 4 * kCols; col < kSize; col += kColumnWarps * kCols) {
      Accumulator<kCols> product[1] = {};
      const auto left = [&](uint32_t(&a)[4], int, int step) {
        grad_scores.template load_left<true>(a, 16 * step, row);
      };
      multiply<T, kKeys, true>(product, left, key, col);
      sums.add(product[0], row, col);
    }
  }
};

template <class T, int kSize>
__device__ __forceinline__ void run_key_tile(const AttentionBackward& params, const WorkItem& work,
                                             int first_key) {
  using Shared = Storage<T, kSize>;
  auto& shared = shared_storage<Shared>();
  const AttentionProblem& problem = params.problem;
  const int own_warp = warp(), row = own_warp * 16, key = first_key + row;

  auto tiles = walk_queries<Shared::kKeys>(params, work.head, first_key);
  const auto copy_next = [&](int stage) {
    if (!tiles.next()) return false;
    shared.copy_queries(stage, params, QueryTile::at(params, work.head, tiles.index));
    return true;
  };
  bool has_tile = copy_next(0);
  if (has_tile) {
    copy_rows<Shared::kThreads>(shared.key, problem.key, work.head, first_key, problem.keys);
    copy_rows<Shared::kThreads>(shared.value, problem.value, work.head, first_key, problem.keys);
  }

  Accumulator<kSize> grad_key[1] = {}, grad_value[1] = {};
  for (int stage = 0; has_tile; stage = (stage + 1) % Shared::kStages) {
    const QueryTile tile = QueryTile::at(params, work.head, tiles.index);
    const TileKind kind = tiles.kind;
    ptx::commit_copies();
    ptx::wait_for_copies();
    __syncthreads();  // this stage has come, and the last dS has been read
    if constexpr (Shared::kStages == 2) has_tile = copy_next(stage ^ 1);

    // The key is read anew, or Philox's round keys would stay in registers.
    const FragmentDropout dropout(problem.dropout);
    const uint32_t drawn = draw(dropout, problem, tile, key);

    // Beside the sums of large heads, registers hold half of the scores.
    constexpr int kAtOnce = kSize == 64 ? kTileQueries : kTileQueries / 2;
#pragma unroll 1
    for (uint32_t first = 0; first < kTileQueries; first += kAtOnce) {
      Accumulator<kAtOnce> p[1] = {}, grad[1] = {};
      multiply<T, kSize, false>(p, from_rows(shared.key, row), shared.query[stage], first);
      to_probabilities<T, kSize>(p[0], first, problem, shared.terms[stage], tile, kind, key);
      multiply<T, kSize, false>(grad, from_rows(shared.value, row), shared.grad_out[stage], first);
      LeftOperand<kAtOnce> dropped[1], grad_scores[1];
      to_score_gradients<T>(p[0], grad[0], first, shared.terms[stage], kind, dropout, drawn,
                            dropped[0]);
      add_grad_mask(grad[0], first, params, tile, key);
      narrow<T>(grad[0], grad_scores[0]);
      share_rows(shared.grad_scores, grad_scores[0], row, first);
      multiply<T, kAtOnce, true>(grad_value, from_registers(dropped), shared.grad_out[stage], 0,
                                 first);
      multiply<T, kAtOnce, true>(grad_key, from_registers(grad_scores), shared.query[stage], 0,
                                 first);
    }

    __syncthreads();  // dS is whole, and the stage has been read
    if constexpr (Shared::kStages == 1) has_tile = copy_next(0);
    shared.add_grad_query(QuerySums<kSize>::of(params, work.part, tile.position(params)), own_warp);
  }
  store_key_gradients<T>(grad_key[0], grad_value[0], params, work.head, key);
}

}  // namespace

template <class T, int kSize>
__global__ __launch_bounds__(Storage<T, kSize>::kThreads) void attention_backward_mma(
    const __grid_constant__ AttentionBackward params, int first_key) {
#if TORCH_EXT_HAS_MMA
  constexpr int kKeys = Storage<T, kSize>::kKeys;
  const WorkItem work(blockIdx.x, params.problem.key_heads, key_parts<kKeys>(params));
  const int key = first_key + work.part * kKeys;
  if (key < params.problem.keys) run_key_tile<T, kSize>(params, work, key);
#else
  __trap();
#endif
}

Status backward_with_mma(const AttentionBackward& params, Stream stream) {
  const AttentionProblem& problem = params.problem;
  return dispatch_tiles(problem, [&]<class T, int kSize>() -> Status {
    using Shared = Storage<T, kSize>;
    const int parts = key_parts<Shared::kKeys>(params),
              blocks = problem.batch * problem.key_heads * parts;
    // Only shares take several launches. A loop in the kernel would cost registers that it lacks.
    for (int key = 0; key < problem.keys; key += parts * Shared::kKeys) {
      const auto kernel = attention_backward_mma<T, kSize>;
      TORCH_EXT_RETURN_IF_ERROR(
          launch_with_shared<Shared>(kernel, blocks, Shared::kThreads, stream, params, key));
    }
    return cudaSuccess;
  });
}

}  // namespace torch_ext::cuda::attention
