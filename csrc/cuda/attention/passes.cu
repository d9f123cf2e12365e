// The launches of fused attention, and the small kernels around its main ones.
//
// Both passes first survey the masks, if there are any. Backward then gathers what it needs of each
// query, and ends by rounding the sums of grad_query.
#include "cuda/attention/gradients.cuh"
#include "cuda/attention/launch.cuh"
#include "cuda/attention/online_softmax.cuh"

namespace torch_ext::cuda {
namespace attention {

constexpr int kSurveyThreads = 256;

// A block surveys one patch: first those of the key masks, then those of the full mask.
template <class T>
__global__ void attention_survey_masks(const __grid_constant__ AttentionProblem problem) {
  constexpr int kPatch = MaskSurvey::kPatch;
  const uint32_t key_patches = problem.key_survey.patches();
  const bool is_full = blockIdx.x >= key_patches;
  const MaskSurvey& survey = is_full ? problem.full_survey : problem.key_survey;
  const uint32_t patch = blockIdx.x - (is_full ? key_patches : 0),
                 patch_row = patch / survey.key_patches;
  const int pair = patch_row / survey.query_patches,
            first_query = patch_row % survey.query_patches * kPatch;
  const Head head{pair / survey.heads, pair % survey.heads};
  const int key = patch % survey.key_patches * kPatch + threadIdx.x % kPatch;

  bool is_visible = false, is_biased = false;
  const auto note = [&](float bias) {
    is_visible |= bias != -kInfinity;
    is_biased |= bias != 0;
  };
  if (is_full && key < problem.keys) {
    const AttentionMask& mask = problem.full_mask;
    read_mask<T>(mask, head, [&](const auto* first, auto bias) {
#pragma unroll
      for (int step = 0; step < kPatch; step += kSurveyThreads / kPatch) {
        const int query = first_query + step + threadIdx.x / kPatch;
        if (query < problem.queries)
          note(bias(__ldg(first + query * mask.query_stride + key * mask.key_stride)));
      }
    });
  } else if (!is_full && threadIdx.x < kPatch) {
    float total = 0;
    for (const AttentionMask& mask : problem.key_masks) {
      if (mask.data == nullptr || key >= problem.keys) continue;
      read_mask<T>(mask, head, [&](const auto* first, auto bias) {
        total = add_bias(total, bias(__ldg(first + key * mask.key_stride)));
      });
    }
    problem.key_bias[int64_t{patch} * kPatch + threadIdx.x] = total;
    if (key < problem.keys) note(total);
  }
  const bool some_visible = __syncthreads_or(is_visible), some_biased = __syncthreads_or(is_biased);
  if (threadIdx.x == 0) {
    if (blockIdx.x == 0 && problem.items_taken != nullptr) *problem.items_taken = 0;
    survey.findings[patch] =
        (some_visible ? MaskSurvey::kSomeVisible : 0) | (some_biased ? MaskSurvey::kSomeBiased : 0);
  }
}

// These two have a block for each tile of queries.
__device__ __forceinline__ Head head_of_block(const AttentionBackward& params) {
  const int pair = blockIdx.x / params.query_tiles;
  return {pair / params.problem.heads, pair % params.problem.heads};
}

constexpr int kLanesPerQuery = 8, kTermThreads = kTileQueries * kLanesPerQuery;

template <class T, int kSize>
__global__ __launch_bounds__(kTermThreads) void attention_query_terms(
    const __grid_constant__ AttentionBackward params) {
  const AttentionProblem& problem = params.problem;
  const Head head = head_of_block(params);
  const int row = threadIdx.x / kLanesPerQuery,
            query = blockIdx.x % params.query_tiles * kTileQueries + row;
  const int64_t position = Queries{problem, head, query}.position();

  float dot = 0;
#pragma unroll 1
  for (int first = 0; first < kSize; first += kLanesPerQuery * kPack) {
    const int col = first + threadIdx.x % kLanesPerQuery * kPack;
    if (query >= problem.queries || col >= problem.out.size) break;
    const auto load = [&](const Heads& tensor) {
      return bit_cast<Pack<T>>(__ldg(
          reinterpret_cast<const uint4*>(tensor.row<T>(head.batch, head.index, query) + col)));
    };
    const Pack<T> out = load(problem.out), grad_out = load(params.grad_out);
    const auto remainders = bit_cast<Pack<uint8_t>>(__ldg(
        reinterpret_cast<const uint2*>(problem.remainder + position * problem.out.size + col)));
#pragma unroll
    for (int i = 0; i < kPack; ++i) dot += with_remainder<T>(out[i], remainders[i]) * grad_out[i];
  }
#pragma unroll
  for (int distance = 1; distance < kLanesPerQuery; distance *= 2)
    dot += __shfl_xor_sync(~0U, dot, distance);

  if (threadIdx.x % kLanesPerQuery == 0) {
    // A query with nothing to see, or past the end, has an inverse sum of 0 and so P = 0.
    const auto* all_stats = reinterpret_cast<const SoftmaxStats<float>*>(problem.stats);
    const auto stats = query < problem.queries ? all_stats[position] : SoftmaxStats<float>{};
    const bool is_moderate = fabsf(stats.shift) <= kModerateShift;
    const auto keep_scale = static_cast<float>(problem.dropout.keep_scale);
    QueryTerms& terms = params.terms[blockIdx.x];
    terms.shift[row] = is_moderate ? 0 : stats.shift;
    terms.offset[row] = (is_moderate ? stats.shift * kLog2E : 0) - log2f(stats.inverse_sum);
    terms.delta[row] = keep_scale == 0 ? 0 : dot * fast_reciprocal(keep_scale);
  }

  for (int share = 0; share < max(params.shares, 1); ++share) {
    auto* sums = reinterpret_cast<float4*>(QuerySums<kSize>::of(params, share, blockIdx.x).first);
#pragma unroll
    for (int i = 0; i < QuerySums<kSize>::kFloats / 4; i += kTermThreads)
      __stwb(sums + i + threadIdx.x, float4{});
  }
}

template <class T, int kSize>
__global__ __launch_bounds__(kWarpgroup) void attention_grad_query(
    const __grid_constant__ AttentionBackward params) {
  const AttentionProblem& problem = params.problem;
  const int row = 16 * warp(), query = blockIdx.x % params.query_tiles * kTileQueries + row;
  if (query >= problem.queries) return;
  Accumulator<kSize> total = {};
#pragma unroll 1
  for (int share = 0; share < max(params.shares, 1); ++share)
    QuerySums<kSize>::of(params, share, blockIdx.x).add_to(total, row);
  store_gradient<T>(total, problem.scale * static_cast<float>(problem.dropout.keep_scale),
                    params.grad_query, head_of_block(params), query, problem.queries);
}

namespace {

// Also zeroes the count of items taken.
Status survey_masks(const AttentionProblem& problem, Stream stream) {
  const int64_t patches = problem.key_survey.patches() + problem.full_survey.patches();
  if (patches == 0 && problem.items_taken != nullptr) {
    return cudaMemsetAsync(problem.items_taken, 0, sizeof(uint32_t), stream);
  }
  if (patches == 0) return cudaSuccess;
  return dispatch_16_bit(problem.dtype, [&]<class T> {
    attention_survey_masks<T><<<patches, kSurveyThreads, 0, stream>>>(problem);
    return cudaGetLastError();
  });
}

}  // namespace
}  // namespace attention

template <>
Status launch(const AttentionForward& params, Stream stream) {
  using namespace attention;
  const AttentionProblem& problem = params.problem;
  TORCH_EXT_RETURN_IF_ERROR(survey_masks(problem, stream));
  return (problem.unit == MatrixUnit::Wgmma ? forward_with_wgmma : forward_with_mma)(problem,
                                                                                     stream);
}

template <>
Status launch(const AttentionBackward& params, Stream stream) {
  using namespace attention;
  const AttentionProblem& problem = params.problem;
  const int tiles = problem.batch * problem.heads * params.query_tiles;
  TORCH_EXT_RETURN_IF_ERROR(survey_masks(problem, stream));
  return dispatch_tiles(problem, [&]<class T, int kSize>() -> Status {
    attention_query_terms<T, kSize><<<tiles, kTermThreads, 0, stream>>>(params);
    TORCH_EXT_RETURN_IF_ERROR(cudaGetLastError());
    TORCH_EXT_RETURN_IF_ERROR((problem.unit == MatrixUnit::Wgmma
                                   ? backward_with_wgmma
                                   : backward_with_mma)(params, stream));
    attention_grad_query<T, kSize><<<tiles, kWarpgroup, 0, stream>>>(params);
    return cudaGetLastError();
  });
}

}  // namespace torch_ext::cuda
