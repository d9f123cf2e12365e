// The forward softmax of a warp's 16 queries, a tile of keys at a time.
#pragma once

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/masks.cuh"
#include "cuda/attention/remainder.cuh"
#include "params/softmax.h"

namespace torch_ext::cuda::attention {

// Up to here, exp(logit - shift) may be one fused multiply-add and an exp2. Beyond, the rounding of
// shift * log2(e) would show, and at finfo.min it overflows.
constexpr float kModerateShift = 256;

// A warp's 16 queries.
struct Queries {
  const AttentionProblem& problem;
  Head head;
  int first;

  // Among the rows of all scores.
  __device__ int64_t position() const { return head.position(problem) * problem.queries + first; }
};

template <class T, int kSize, int kKeys>
class OnlineSoftmax {
 public:
  struct Decisions {
    uint32_t words[kKeys / 64];
  };

  // Needs no scores, so it can run while they are computed.
  __device__ __forceinline__ static Decisions draw(const FragmentDropout& dropout,
                                                   const Queries& queries, int key) {
    Decisions decisions{};
    if (!dropout) return decisions;
#pragma unroll
    for (int i = 0; i < kKeys / 64; ++i)
      decisions.words[i] = dropout.draw(queries.position(), key + 64 * i);
    return decisions;
  }

  // Turns scores into the weights of their values. `rescale` must follow, before those are added.
  __device__ __forceinline__ void weigh(Accumulator<kKeys>& scores, const Queries& queries,
                                        TileKind kind, int key, const FragmentDropout& dropout,
                                        const Decisions& decisions) {
    float factor = queries.problem.scale;  // what still lies between the registers and the logits
    if (kind != kVisible) {
      to_logits<T, kSize, false>(scores, queries.problem, queries.head, kind, queries.first, key);
      factor = 1;
    }

    float largest[2] = {-kInfinity, -kInfinity}, shift[2];
    for_each_element(
        scores, [&](float score, int, int i) { largest[i / 2] = fmaxf(largest[i / 2], score); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float before = largest_[row];
      largest_[row] = fmaxf(
          before, across_row(largest[row], [](float a, float b) { return fmaxf(a, b); }) * factor);
      shift[row] = shift_of(row);
      correction_[row] = fast_exp(before - shift[row]);
      sum_[row] *= correction_[row];
    }

    if (__any_sync(~0U, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > kModerateShift)) {
      for_each_element(scores, [&](float& score, int, int i) {
        score = __fmul_rn(score, factor) - shift[i / 2];
      });
      factor = 1;
      shift[0] = shift[1] = 0;
    }
    for_each_element(scores, [&](float& score, int, int i) {
      score = ptx::exp2(fmaf(score, factor * kLog2E, shift[i / 2] * -kLog2E));
      sum_[i / 2] += score;
    });
    // Or the additions may move below the dropout, which then needs a copy of each weight.
    for (float& sum : sum_) ptx::pin(sum);

    if (!dropout) return;
#pragma unroll
    for (int i = 0; i < kKeys / 64; ++i) FragmentDropout::apply(scores, 8 * i, decisions.words[i]);
  }

  template <int kGroups>
  __device__ __forceinline__ void rescale(float (&out)[kGroups][4]) const {
    for_each_element(out, [&](float& value, int, int i) { value *= correction_[i / 2]; });
  }

  // Normalises the output and writes it, with what backward needs.
  template <int kGroups>
  __device__ __forceinline__ void finish(float (&out)[kGroups][4], const Queries& queries) const {
    const auto& [problem, head, first] = queries;
    const int rows = problem.queries - first;
    auto* stats = reinterpret_cast<float2*>(problem.stats) + queries.position();
    static_assert(sizeof(SoftmaxStats<float>) == sizeof(float2));
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = across_row(sum_[row], [](float a, float b) { return a + b; });
      const float inverse_sum = sum == 0 ? 0 : fast_reciprocal(sum);
      factors[row] = inverse_sum * static_cast<float>(problem.dropout.keep_scale);
      if (lane() % 4 == 0 && fragment_row(2 * row) < rows)
        stats[fragment_row(2 * row)] = {shift_of(row), inverse_sum};
    }
    for_each_element(out, [&](float& value, int, int i) { value *= factors[i / 2]; });
    const Heads& target = problem.out;
    store_rows(out, target.row<T>(head.batch, head.index, first), target.row_stride, rows,
               target.size);
    if (problem.remainder != nullptr)
      store_remainders<T>(out, problem.remainder + queries.position() * target.size, rows,
                          target.size);
  }

 private:
  // Four neighbouring lanes share a row.
  template <class Combine>
  __device__ __forceinline__ static float across_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(~0U, value, 1));
    return combine(value, __shfl_xor_sync(~0U, value, 2));
  }

  __device__ float shift_of(int row) const {
    return largest_[row] == -kInfinity ? 0 : largest_[row];
  }

  float largest_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {};  // over this lane's columns
  float correction_[2];
};

}  // namespace torch_ext::cuda::attention
