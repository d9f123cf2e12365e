// The launch before a grouped GEMM: it checks the ends, and cuts C into M tiles.
//
// One CTA, with a warp for each group. It reads the ends and writes 20 bytes for each M tile. The
// assertions stand here because a call would serialise the GEMM's wgmma, and because they must stop
// every CTA of the GEMM from writing.
#include "cuda/common/check.cuh"
#include "cuda/common/dispatch.cuh"
#include "cuda/common/fragment.cuh"
#include "params/grouped.h"

namespace torch_ext::cuda {
namespace {

constexpr int kThreads = 1024;

// Where a group begins, and so where the one before it ends.
__device__ int64_t begin_of(const GroupedPlan& p, int group) {
  return group == 0 ? 0 : p.ends[group - 1];
}

// The whole CTA gets the answer, and one thread raises the assertion.
__device__ bool check_ends(const GroupedPlan& p) {
  const int groups = p.problem.groups, tokens = p.problem.tokens();
  bool is_out_of_range = false, decreases = false;
  for (int group = threadIdx.x; group < groups; group += kThreads) {
    const int64_t end = begin_of(p, group + 1);
    is_out_of_range |= end < 0 || end > tokens;
    decreases |= end < begin_of(p, group);
  }
  is_out_of_range = __syncthreads_or(is_out_of_range);
  decreases = __syncthreads_or(decreases);
  const bool is_short = !p.allow_trailing && begin_of(p, groups) != tokens;
  if (threadIdx.x == 0) {
    TORCH_EXT_DEVICE_CHECK(!is_out_of_range,
                           "grouped_matmul: group_ends must be between 0 and the rows of x. It "
                           "holds cumulative ends, such as counts.cumsum(0).");
    TORCH_EXT_DEVICE_CHECK(!decreases,
                           "grouped_matmul: group_ends must not decrease. For per-group counts, "
                           "pass counts.cumsum(0).");
    TORCH_EXT_DEVICE_CHECK(!is_short,
                           "grouped_matmul: group_ends must end at the rows of x unless "
                           "allow_trailing is set. For per-group counts, pass counts.cumsum(0).");
  }
  return !(is_out_of_range || decreases || is_short);
}

// All that a group writes, as one M tile of any height. Trailing tokens come as one more group.
__device__ MTile whole_group(const GroupedPlan& p, int group) {
  const GroupedProblem& problem = p.problem;
  const bool is_trailing = group == problem.groups;
  const int begin = begin_of(p, group);
  const int tokens = (is_trailing ? problem.tokens() : begin_of(p, group + 1)) - begin;
  if (problem.form != GroupedForm::Reduce) {
    return {group, begin, tokens, 0, is_trailing ? 0 : problem.k};
  }
  const bool is_untouched = is_trailing || (problem.adds && tokens == 0);
  return {group, 0, is_untouched ? 0 : problem.m, begin, tokens};
}

__global__ void __launch_bounds__(kThreads) grouped_plan(const GroupedPlan p) {
  __shared__ uint32_t listed;
  if (threadIdx.x == 0) listed = 0;
  if (!check_ends(p)) return;

  // The order of the groups in the list varies, but no tile's sum depends on it.
  for (int group = warp(); group <= p.problem.groups; group += kThreads / kWarp) {
    const MTile whole = whole_group(p, group);
    const int count = ceil_div(whole.rows, MTile::kMaxRows);
    const uint32_t first = __shfl_sync(~0U, lane() == 0 ? atomicAdd(&listed, count) : 0, 0);
    for (int i = lane(); i < count; i += kWarp) {
      MTile tile = whole;
      tile.row += i * MTile::kMaxRows;
      tile.rows = min(whole.rows - i * MTile::kMaxRows, MTile::kMaxRows);
      p.problem.m_tiles[first + i] = tile;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *p.problem.counters = {.m_tiles = listed, .tiles_claimed = 0};
}

}  // namespace

template <>
Status launch(const GroupedPlan& p, Stream stream) {
  grouped_plan<<<1, kThreads, 0, stream>>>(p);
  return cudaGetLastError();
}

}  // namespace torch_ext::cuda
