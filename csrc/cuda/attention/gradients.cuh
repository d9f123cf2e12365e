// Backward's elementwise work between its GEMMs, on a warp's 16 keys by a tile of queries, and its
// epilogue. With M the dropout's 0 or 1, * an elementwise product and p the rate:
//
//   delta = (1 - p) rowsum(dO * O)
//   dP = dO V^T     dS = (P * M) * dP - P * delta
//   dV = (P * M)^T dO     dK = dS^T Q     dQ = dS K
//
// The factors scale and 1 / (1 - p) are left for the epilogue.
#pragma once

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/logits.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/ptx/global.cuh"

namespace torch_ext::cuda::attention {

// A warp's lanes hold a tile's terms in pairs, and four warps of 16 rows cover its dQ.
static_assert(kBackwardTileQueries == 64);

// From one array of QueryTerms, the value for the query of this lane's element [group][i].
__device__ __forceinline__ float term_of(const float* terms, int group, int i) {
  const float2 pair = reinterpret_cast<const float2*>(terms)[group * 4 + lane() % 4];
  return i % 2 == 0 ? pair.x : pair.y;
}

// The dropout's keep bits for the warp's 16 keys from `key`.
__device__ __forceinline__ uint32_t draw(const FragmentDropout& dropout,
                                         const AttentionProblem& problem, const QueryTile& tile,
                                         int key) {
  if (!dropout) return 0;
  return dropout.draw_transposed(tile.head.dropout_row(problem, tile.first_query()), key);
}

// Recomputes P from the scores.
// Here and below, a fragment holds the tile's queries from `first` on.
template <class T, class Tiles, int kGroups>
__device__ __forceinline__ void to_probabilities(float (&scores)[kGroups][4], uint32_t first,
                                                 const AttentionProblem& problem,
                                                 const QueryTerms& terms, const QueryTile& tile,
                                                 TileKind kind, int key) {
  float factor =
      to_logits<T, Tiles>(scores, problem, tile.head, kind, tile.first_query() + first, key);
  const float2 shifts = reinterpret_cast<const float2*>(terms.shift)[lane()];
  if (__any_sync(~0U, shifts.x != 0 || shifts.y != 0)) {
    // The cap keeps P finite, should the last bit of a huge score differ from forward's.
    for_each_element(scores, [&](float& score, int group, int i) {
      const float shift = term_of(terms.shift + first, group, i);
      score = fminf(__fmul_rn(score, factor) - shift, shift != 0 ? 0 : kInfinity);
    });
    factor = 1;
  }
  for_each_element(scores, [&](float& score, int group, int i) {
    score = ptx::exp2(fmaf(score, factor * kLog2E, -term_of(terms.lse + first, group, i)));
  });
}

// Rounds P * M into `dropped`, and turns `grad` from dP into dS.
template <class T, int kGroups>
__device__ __forceinline__ void to_score_gradients(float (&p)[kGroups][4],
                                                   float (&grad)[kGroups][4], uint32_t first,
                                                   const QueryTerms& terms, TileKind kind,
                                                   const FragmentDropout& dropout, uint32_t keep,
                                                   OperandA<8 * kGroups>& dropped) {
  const float* deltas = terms.delta + first;
  // In bf16, a hidden row of V may be so large that dP overflows, and 0 * inf would be NaN.
  if (!std::is_same_v<T, __half> && kind != kVisible) {
    for_each_element(grad, [&](float& value, int group, int i) {
      if (p[group][i] == 0) value = 0;
    });
  }
  if (dropout) {
    for_each_element(grad, [&](float& value, int group, int i) {
      const float centre = p[group][i] * term_of(deltas, group, i);
      if (!FragmentDropout::keeps_transposed(keep >> first / 2, group, i)) p[group][i] = 0;
      value = p[group][i] * value - centre;
    });
    narrow<T>(p, dropped);  // after the branches, this would cost a copy of P
  } else {
    for_each_element(grad, [&](float& value, int group, int i) {
      value = p[group][i] * (value - term_of(deltas, group, i));
    });
    narrow<T>(p, dropped);
  }
}

// Adds dS to a mask's gradient, if one is wanted.
template <int kGroups>
__device__ __forceinline__ void add_grad_mask(float (&grad)[kGroups][4], uint32_t first,
                                              const AttentionBackward& params,
                                              const QueryTile& tile, int key) {
  const HeadTensor& target = params.grad_mask;
  if (target.data == nullptr) return;
  const AttentionProblem& problem = params.problem;
  const int own_lane = ptx::fresh_lane(), own_key = key + fragment_row(0, own_lane),
            own_query = tile.first_query() + first + fragment_col(0, 0, own_lane);
  float* own = target.row<float>(tile.head.item.batch, tile.head.index, own_query) + own_key;
  const auto keep_scale = static_cast<float>(problem.dropout.keep_scale);
  for_each_element(grad, [&](float value, int group, int i) {
    const int down = i / 2 * 8, across = group * 8 + i % 2;
    if (down < problem.sequences.key_rows - own_key &&
        across < problem.sequences.query_rows - own_query) {
      ptx::add(own + across * target.row_stride + down, value * keep_scale);
    }
  });
}

// Stores a warp's dS in shared memory, for the GEMM of dQ.
template <class T, int kKeys, int kSlices>
__device__ __forceinline__ void store_grad_scores(Tile<T, kKeys, kBackwardTileQueries>& tile,
                                                  const uint32_t (&rows)[kSlices][4], int row,
                                                  uint32_t first) {
  const int own_lane = ptx::fresh_lane();
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice)
    tile.store_a(rows[slice], row, first + 16 * slice, own_lane);
}

// One query tile's fp32 accumulator of dQ in global memory: FlashAttention's dq_accum. It is laid
// out as fragments are, so that a warp's accesses coalesce.
template <int kHeadDim>
class GradQueryAccum {
 public:
  static constexpr int kFloats = kBackwardTileQueries * kHeadDim;

  __device__ static GradQueryAccum of(const AttentionBackward& params, int split, int64_t tile) {
    const int64_t tiles = params.problem.query_tiles.max_work_tiles(params.problem.heads);
    return {params.grad_query_accum + ((params.splits > 0 ? split * tiles : 0) + tile) * kFloats};
  }

  float* first;

  // Adds atomically to the 16 queries from `row`, and the columns from `col`.
  template <int kGroups>
  __device__ __forceinline__ void add(const float (&values)[kGroups][4], int row, int col) const {
    float* own = first + row * kHeadDim + col * 16 + ptx::fresh_lane() * kLaneStride;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (kLaneStride == 4) {
        ptx::add(own + group * kGroupFloats, values[group]);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          ptx::add(own + group * kGroupFloats + i * kWarp, values[group][i]);
      }
    }
  }

  // Adds the 16 queries from `row` to `values`.
  __device__ __forceinline__ void add_to(Accumulator<kHeadDim>& values, int row) const {
    const float* own = first + row * kHeadDim + lane() * kLaneStride;
    for_each_element(values, [&](float& value, int group, int i) {
      const float* of_group = own + group * kGroupFloats;
      value += kLaneStride == 4 ? element_of(__ldg(reinterpret_cast<const float4*>(of_group)), i)
                                : __ldg(of_group + i * kWarp);
    });
  }

 private:
  static constexpr int kGroupFloats = 16 * 8;
#if __CUDA_ARCH__ >= 900
  static constexpr int kLaneStride = 4;  // one atomic takes four floats
#else
  static constexpr int kLaneStride = 1;
#endif
};

// Writes the sums of the first `cols` columns over the first `rows`. It is a reduce-scatter among
// the 8 lanes that share a column: at each shuffle a lane hands over half of what it still has.
template <int kGroups>
__device__ __forceinline__ void store_column_sums(const float (&values)[kGroups][4], float* target,
                                                  int rows, int cols) {
  float sums[2 * kGroups];
#pragma unroll
  for (int j = 0; j < 2 * kGroups; ++j) {
    sums[j] = fragment_row(0) < rows ? values[j / 2][j % 2] : 0;
    if (fragment_row(2) < rows) sums[j] += values[j / 2][j % 2 + 2];
  }
#pragma unroll
  for (int distance = 16, half = kGroups; distance >= 4; distance /= 2, half /= 2) {
    const bool is_upper = (lane() & distance) != 0;
#pragma unroll
    for (int j = 0; j < kGroups; ++j) {
      if (j >= half) continue;
      const float lower = sums[j], upper = sums[j + half];
      sums[j] =
          (is_upper ? upper : lower) + __shfl_xor_sync(~0U, is_upper ? lower : upper, distance);
    }
  }
  constexpr int kOwnGroups = kGroups / 8;
#pragma unroll
  for (int group = 0; group < kOwnGroups; ++group) {
    const int col = fragment_col(lane() / 4 * kOwnGroups + group, 0);
    if (col < cols)
      *reinterpret_cast<float2*>(target + col) = {sums[2 * group], sums[2 * group + 1]};
  }
}

// Scales and writes a warp's 16 rows from `row`, and their sum if a bias gradient needs it.
template <class T, int kGroups>
__device__ __forceinline__ void store_gradient(float (&values)[kGroups][4], float factor,
                                               const HeadGradient& target,
                                               const Sequence<int>& sequence, Head head, int row) {
  const int length = sequence.length;
  if (row >= length) return;
  const HeadTensor& rows = target.rows;
  for_each_element(values, [&](float& value, int, int) { value *= factor; });
  store_rows(values, head.row<T>(rows, sequence, row), rows.row_stride, length - row,
             rows.head_dim);
  if (target.sums.data == nullptr) return;
  float* sums =
      target.sums.row<float>(head.item.batch, head.index, row / HeadGradient::kSummedRows);
  store_column_sums(values, sums, length - row, rows.head_dim);
}

// The epilogue of a key tile, for a warp's 16 keys from `key`.
template <class T, int kGroups>
__device__ __forceinline__ void store_key_gradients(float (&grad_key)[kGroups][4],
                                                    float (&grad_value)[kGroups][4],
                                                    const AttentionBackward& params, Head key_head,
                                                    int key) {
  const AttentionProblem& problem = params.problem;
  const auto keep_scale = static_cast<float>(problem.dropout.keep_scale);
  store_gradient<T>(grad_key, keep_scale * problem.modifiers.scale, params.grad_key,
                    key_head.item.keys, key_head, key);
  store_gradient<T>(grad_value, keep_scale, params.grad_value, key_head.item.keys, key_head, key);
}

}  // namespace torch_ext::cuda::attention
