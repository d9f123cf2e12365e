// The launches of each pass of fused attention, and the small kernels around the main ones.
//
// Both passes first build the block masks, if there are masks, or else list a packed batch's work
// (packed.cu). Backward then has a preprocessing kernel, for each query's LSE and delta, and a
// postprocessing one, which rounds dQ.
#include "cuda/attention/gradients.cuh"
#include "cuda/attention/launch.cuh"
#include "cuda/attention/online_softmax.cuh"

namespace torch_ext::cuda {
namespace attention {

constexpr int kBlockMaskThreads = 256;

// A CTA finds the flags of one mask block. The first CTAs take the key masks, which they also sum
// into key_bias, and the rest take the full mask.
template <class T>
__global__ void attention_block_masks(const __grid_constant__ AttentionProblem problem) {
  constexpr int kBlockSize = BlockMask::kBlockSize;
  const AttentionMasks& masks = problem.modifiers.masks;
  const uint32_t key_mask_blocks = masks.key_block_mask.blocks();
  const bool is_full = blockIdx.x >= key_mask_blocks;
  const BlockMask& block_mask = is_full ? masks.full_block_mask : masks.key_block_mask;
  const uint32_t block = blockIdx.x - (is_full ? key_mask_blocks : 0),
                 block_row = block / block_mask.key_blocks;
  const int pair = block_row / block_mask.query_blocks,
            first_query = block_row % block_mask.query_blocks * kBlockSize;
  const int batch = pair / block_mask.heads, head = pair % block_mask.heads;
  const int key = block % block_mask.key_blocks * kBlockSize + threadIdx.x % kBlockSize;
  const int queries = problem.sequences.query_rows, keys = problem.sequences.key_rows;

  bool is_visible = false, is_biased = false;
  const auto observe = [&](float bias) {
    is_visible |= bias != -kInfinity;
    is_biased |= bias != 0;
  };
  if (is_full && key < keys) {
    const AttentionMask& mask = masks.full_mask;
    read_mask<T>(mask, batch, head, [&](const auto* first, auto to_bias) {
#pragma unroll
      for (int row = 0; row < kBlockSize; row += kBlockMaskThreads / kBlockSize) {
        const int query = first_query + row + threadIdx.x / kBlockSize;
        if (query < queries)
          observe(to_bias(__ldg(first + query * mask.query_stride + key * mask.key_stride)));
      }
    });
  } else if (!is_full && threadIdx.x < kBlockSize) {
    float total = 0;
    for (const AttentionMask& mask : masks.key_masks) {
      if (mask.data == nullptr || key >= keys) continue;
      read_mask<T>(mask, batch, head, [&](const auto* first, auto to_bias) {
        total = add_bias(total, to_bias(__ldg(first + key * mask.key_stride)));
      });
    }
    masks.key_bias[int64_t{block} * kBlockSize + threadIdx.x] = total;
    if (key < keys) observe(total);
  }
  const bool some_visible = __syncthreads_or(is_visible), some_biased = __syncthreads_or(is_biased);
  if (threadIdx.x == 0) {
    if (blockIdx.x == 0 && problem.tiles_claimed != nullptr) *problem.tiles_claimed = 0;
    block_mask.flags[block] =
        (some_visible ? BlockMask::kSomeVisible : 0) | (some_biased ? BlockMask::kSomeBiased : 0);
  }
}

// The next two kernels have a CTA for each query tile, in the order of their scratch memory.
__device__ __forceinline__ bool cta_has_tile(const AttentionProblem& problem) {
  return blockIdx.x < WorkTile::count(problem.query_tiles, problem.heads);
}

__device__ __forceinline__ WorkTile tile_of_cta(const AttentionProblem& problem) {
  return WorkTile::at(problem, problem.query_tiles, problem.heads, blockIdx.x);
}

constexpr int kLanesPerQuery = 8, kTermThreads = kBackwardTileQueries * kLanesPerQuery;

// Preprocessing: fills in a tile's QueryTerms, and zeroes its accumulators of dQ.
template <class T, int kHeadDim>
__global__ __launch_bounds__(kTermThreads) void attention_query_terms(
    const __grid_constant__ AttentionBackward params) {
  const AttentionProblem& problem = params.problem;
  if (!cta_has_tile(problem)) return;
  const WorkTile work = tile_of_cta(problem);
  const QueryTile tile{{work.item, work.head}, work.part};
  const Sequence<int> sequence = work.item.queries;
  const int row = threadIdx.x / kLanesPerQuery, query = tile.first_query() + row;
  const int64_t dense_row = tile.head.dense_row(problem, query);

  float dot = 0;
#pragma unroll 1
  for (int first = 0; first < kHeadDim; first += kLanesPerQuery * kPack) {
    const int col = first + threadIdx.x % kLanesPerQuery * kPack;
    if (query >= sequence.length || col >= problem.out.head_dim) break;
    const auto load = [&](const HeadTensor& tensor) {
      return bit_cast<Pack<T>>(
          __ldg(reinterpret_cast<const uint4*>(tile.head.row<T>(tensor, sequence, query) + col)));
    };
    const Pack<T> out = load(problem.out), grad_out = load(params.grad_out);
    const auto remainders = bit_cast<Pack<uint8_t>>(__ldg(reinterpret_cast<const uint2*>(
        problem.remainder + dense_row * problem.out.head_dim + col)));
#pragma unroll
    for (int i = 0; i < kPack; ++i) dot += with_remainder<T>(out[i], remainders[i]) * grad_out[i];
  }
#pragma unroll
  for (int distance = 1; distance < kLanesPerQuery; distance *= 2)
    dot += __shfl_xor_sync(~0U, dot, distance);

  if (threadIdx.x % kLanesPerQuery == 0) {
    // A query with nothing to see, or past the end, has an inverse sum of 0 and so P = 0.
    const auto* all_stats = reinterpret_cast<const SoftmaxStats<float>*>(problem.stats);
    const auto stats = query < sequence.length ? all_stats[dense_row] : SoftmaxStats<float>{};
    const bool is_moderate = fabsf(stats.shift) <= kModerateShift;
    const auto keep_scale = static_cast<float>(problem.dropout.keep_scale);
    QueryTerms& terms = params.terms[blockIdx.x];
    terms.shift[row] = is_moderate ? 0 : stats.shift;
    terms.lse[row] = (is_moderate ? stats.shift * kLog2E : 0) - log2f(stats.inverse_sum);
    terms.delta[row] = keep_scale == 0 ? 0 : dot * fast_reciprocal(keep_scale);
  }

  for (int split = 0; split < params.partials(); ++split) {
    auto* sums =
        reinterpret_cast<float4*>(GradQueryAccum<kHeadDim>::of(params, split, blockIdx.x).first);
#pragma unroll
    for (int i = 0; i < GradQueryAccum<kHeadDim>::kFloats / 4; i += kTermThreads)
      __stwb(sums + i + threadIdx.x, float4{});
  }
}

// Postprocessing: adds up a tile's partials of dQ in order, and scales and rounds the result.
template <class T, int kHeadDim>
__global__ __launch_bounds__(kWarpgroup) void attention_grad_query(
    const __grid_constant__ AttentionBackward params) {
  const AttentionProblem& problem = params.problem;
  if (!cta_has_tile(problem)) return;
  const WorkTile work = tile_of_cta(problem);
  const int row = 16 * warp(), query = work.part * kBackwardTileQueries + row;
  if (query >= work.item.queries.length) return;
  Accumulator<kHeadDim> total = {};
#pragma unroll 1
  for (int split = 0; split < params.partials(); ++split)
    GradQueryAccum<kHeadDim>::of(params, split, blockIdx.x).add_to(total, row);
  store_gradient<T>(total, problem.modifiers.scale * static_cast<float>(problem.dropout.keep_scale),
                    params.grad_query, work.item.queries, {work.item, work.head}, query);
}

namespace {

// Lists the work or builds the block masks, and zeroes the TileScheduler's counter.
Status prepare_pass(const AttentionProblem& problem, Stream stream, const WorkList& key_parts = {},
                    int splits = 0) {
  if (problem.sequences.is_packed()) return plan_packed(problem, key_parts, splits, stream);
  const AttentionMasks& masks = problem.modifiers.masks;
  const int64_t blocks = masks.key_block_mask.blocks() + masks.full_block_mask.blocks();
  if (blocks == 0 && problem.tiles_claimed != nullptr) {
    return cudaMemsetAsync(problem.tiles_claimed, 0, sizeof(uint32_t), stream);
  }
  if (blocks == 0) return cudaSuccess;
  return dispatch_16_bit(problem.dtype, [&]<class T> {
    attention_block_masks<T><<<blocks, kBlockMaskThreads, 0, stream>>>(problem);
    return cudaGetLastError();
  });
}

int count_query_tiles(const AttentionProblem& problem) {
  return problem.query_tiles.max_work_tiles(problem.heads);
}

}  // namespace

Status prepare_forward(AttentionProblem& problem, int tile_queries, Stream stream) {
  problem.query_tiles.cut_queries(problem.sequences, tile_queries);
  return prepare_pass(problem, stream);
}

Status prepare_backward(AttentionBackward& params, int tile_keys, Stream stream) {
  const AttentionProblem& problem = params.problem;
  params.key_parts.cut_keys(problem.sequences, tile_keys, params.splits);
  TORCH_EXT_RETURN_IF_ERROR(prepare_pass(problem, stream, params.key_parts, params.splits));
  return dispatch_tiles(problem, [&]<class T, int kHeadDim> {
    attention_query_terms<T, kHeadDim>
        <<<count_query_tiles(problem), kTermThreads, 0, stream>>>(params);
    return cudaGetLastError();
  });
}

}  // namespace attention

template <>
Status launch(const AttentionForward& params, Stream stream) {
  using namespace attention;
  const bool is_wgmma = params.problem.unit == MatrixUnit::Wgmma;
  return (is_wgmma ? forward_with_wgmma : forward_with_mma)(params.problem, stream);
}

template <>
Status launch(const AttentionBackward& params, Stream stream) {
  using namespace attention;
  const AttentionProblem& problem = params.problem;
  const bool is_wgmma = problem.unit == MatrixUnit::Wgmma;
  TORCH_EXT_RETURN_IF_ERROR((is_wgmma ? backward_with_wgmma : backward_with_mma)(params, stream));
  return dispatch_tiles(problem, [&]<class T, int kHeadDim> {
    attention_grad_query<T, kHeadDim>
        <<<count_query_tiles(problem), kWarpgroup, 0, stream>>>(params);
    return cudaGetLastError();
  });
}

}  // namespace torch_ext::cuda
