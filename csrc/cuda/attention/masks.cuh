// From a warp's scores to its logits. Forward holds 16 queries by some keys; backward holds the
// transpose, and must come to the same bits.
#pragma once

#include "cuda/attention/tiles.cuh"
#include "cuda/common/math.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/logic.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace torch_ext::cuda::attention {

// What is hidden stays so, whichever score it had.
__device__ __forceinline__ float add_bias(float logit, float bias) {
  const float lower = fminf(logit, bias), sum = __fadd_rn(logit, bias);
  return lower == -kInfinity ? lower : sum;
}

// Calls body(first, bias) with the head's first element. bias(element) is what that adds to a
// score.
template <class T, class Body>
__device__ __forceinline__ void read_mask(const AttentionMask& mask, Head head, Body body) {
  const int64_t first = head.batch * mask.batch_stride + head.index * mask.head_stride;
  if (mask.dtype == Dtype::Byte) {
    body(static_cast<const uint8_t*>(mask.data) + first, [hides = mask.hides](uint8_t element) {
      return (element != 0) == hides ? -kInfinity : 0.0F;
    });
  } else if (mask.dtype == Dtype::Float32) {
    body(static_cast<const float*>(mask.data) + first, [](float element) { return element; });
  } else {
    body(static_cast<const uint16_t*>(mask.data) + first,
         [](uint16_t element) { return Pack<T>{element}[0]; });
  }
}

// Keys are adjacent, so only a new query takes a new address. Past the ends any element will do.
// The branches of read_mask, and the pins, keep the compiler to `kAtOnce` groups of loads in
// flight, where it would rather spill.
template <class T, bool kTransposed, int kAtOnce, int kGroups>
__device__ __forceinline__ void apply_full_mask(float (&logits)[kGroups][4],
                                                const AttentionProblem& problem, Head head,
                                                int first_query, int first_key) {
  const AttentionMask& mask = problem.full_mask;
  const int own_lane = ptx::fresh_lane(), row = fragment_row(0, own_lane),
            col = fragment_col(0, 0, own_lane);
  const int own_query = first_query + (kTransposed ? col : row), own_key = kTransposed ? row : col;
  const int keys_left = problem.keys - first_key - own_key;
#pragma unroll
  for (int first_group = 0; first_group < kGroups; first_group += kAtOnce) {
    float biases[kAtOnce][4];
    read_mask<T>(mask, head, [&](const auto* first, auto bias) {
      first += first_key * static_cast<int>(mask.key_stride) + own_key;
      for_each_element(biases, [&](float& value, int group, int i) {
        const int down = i / 2 * 8, across = (first_group + group) * 8 + i % 2;
        const uint32_t query = min(own_query + (kTransposed ? across : down), problem.queries - 1);
        const int key = kTransposed ? down : across;
        const auto* in_row = first + uint64_t{query} * static_cast<uint32_t>(mask.query_stride);
        value = bias(ptx::load_if(key < keys_left, in_row + key));
      });
    });
    for_each_element(biases, [&](float bias, int group, int i) {
      float& logit = logits[first_group + group][i];
      logit = add_bias(logit, bias);
      ptx::pin(logit);
    });
  }
}

// `row` and `col` are where the fragment starts: a query and a key, or the reverse if transposed.
// `kSize` is that of the heads, whose sums leave more or fewer registers.
template <class T, int kSize, bool kTransposed, int kGroups>
__device__ __forceinline__ void to_logits(float (&scores)[kGroups][4],
                                          const AttentionProblem& problem, Head head, TileKind kind,
                                          int row, int col) {
  const float scale = problem.scale;
  const int own_lane = ptx::fresh_lane();
  const int own_row = row + fragment_row(0, own_lane), own_col = col + fragment_col(0, 0, own_lane);

  if (kind & kHasKeyBias) {
    const float* biases =
        problem.key_bias +
        int64_t{problem.key_survey.first_patch(head.batch, head.index)} * MaskSurvey::kPatch +
        (kTransposed ? own_row : own_col);
    for_each_element(scores, [&](float& score, int group, int i) {
      const float bias =
          kTransposed
              ? __ldg(biases + i / 2 * 8)
              : element_of(__ldg(reinterpret_cast<const float2*>(biases + group * 8)), i % 2);
      score = fmaf(bias == -kInfinity ? 0 : score, scale, bias);
    });
  } else {
    for_each_element(scores, [&](float& score, int, int) { score = __fmul_rn(score, scale); });
  }

  if (kind & kHasFullMask) {
    constexpr int kAtOnce = kSize == 64 ? 8 : kTransposed ? 2 : 4;
    apply_full_mask<T, kTransposed, kAtOnce>(scores, problem, head, kTransposed ? col : row,
                                             kTransposed ? row : col);
  }

  if (kind & kHasEdge) {
    for_each_element(scores, [&](float& logit, int group, int i) {
      const int own = own_row + i / 2 * 8, ahead = group * 8 + i % 2;
      const bool is_hidden =
          kTransposed
              ? ahead < (own < problem.keys ? own - problem.diagonal - own_col : 8 * kGroups)
              : ahead > min(own + problem.diagonal, problem.keys - 1) - own_col;
      if (is_hidden) logit = -kInfinity;
    });
  }
}

}  // namespace torch_ext::cuda::attention
