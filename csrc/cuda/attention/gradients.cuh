// Backward's work between its products, on a warp's 16 keys by 64 queries, and where results go.
//
// With M the dropout mask, dS = (P M) (dO V^T) - P delta. The scale and 1 / (1 - p) wait for the
// end.
#pragma once

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/masks.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/ptx/global.cuh"

namespace torch_ext::cuda::attention {

constexpr int kTileQueries = QueryTerms::kQueries;

// The term of the query in this lane's element [group][i].
__device__ __forceinline__ float term_of(const float* terms, int group, int i) {
  const float2 pair = reinterpret_cast<const float2*>(terms)[group * 4 + lane() % 4];
  return i % 2 == 0 ? pair.x : pair.y;
}

__device__ __forceinline__ uint32_t draw(const FragmentDropout& dropout,
                                         const AttentionProblem& problem, const QueryTile& tile,
                                         int key) {
  if (!dropout) return 0;
  return dropout.draw_transposed(tile.head.position(problem) * problem.queries + tile.first_query(),
                                 key);
}

// Here and below, a fragment holds some of the tile's queries, from `first` on.
template <class T, int kSize, int kGroups>
__device__ __forceinline__ void to_probabilities(float (&scores)[kGroups][4], uint32_t first,
                                                 const AttentionProblem& problem,
                                                 const QueryTerms& terms, const QueryTile& tile,
                                                 TileKind kind, int key) {
  float factor = problem.scale;
  if (kind != kVisible) {
    to_logits<T, kSize, true>(scores, problem, tile.head, kind, key, tile.first_query() + first);
    factor = 1;
  }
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
    score = ptx::exp2(fmaf(score, factor * kLog2E, -term_of(terms.offset + first, group, i)));
  });
}

// Rounds P M into `dropped`, and turns dO V^T into dS.
template <class T, int kGroups>
__device__ __forceinline__ void to_score_gradients(float (&p)[kGroups][4],
                                                   float (&grad)[kGroups][4], uint32_t first,
                                                   const QueryTerms& terms, TileKind kind,
                                                   const FragmentDropout& dropout, uint32_t drawn,
                                                   LeftOperand<8 * kGroups>& dropped) {
  const float* deltas = terms.delta + first;
  // A hidden value may be so large that dO V^T overflows, which no fp16 can be.
  if (!std::is_same_v<T, __half> && kind != kVisible) {
    for_each_element(grad, [&](float& value, int group, int i) {
      if (p[group][i] == 0) value = 0;
    });
  }
  if (dropout) {
    for_each_element(grad, [&](float& value, int group, int i) {
      const float centre = p[group][i] * term_of(deltas, group, i);
      if (!FragmentDropout::keeps_transposed(drawn >> first / 2, group, i)) p[group][i] = 0;
      value = p[group][i] * value - centre;
    });
    narrow<T>(p, dropped);  // in each branch, or the other would copy P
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
  const Heads& target = params.grad_mask;
  if (target.data == nullptr) return;
  const AttentionProblem& problem = params.problem;
  const int own_lane = ptx::fresh_lane(), own_key = key + fragment_row(0, own_lane),
            own_query = tile.first_query() + first + fragment_col(0, 0, own_lane);
  float* own = target.row<float>(tile.head.batch, tile.head.index, own_query) + own_key;
  const auto keep_scale = static_cast<float>(problem.dropout.keep_scale);
  for_each_element(grad, [&](float value, int group, int i) {
    const int down = i / 2 * 8, across = group * 8 + i % 2;
    if (down < problem.keys - own_key && across < problem.queries - own_query) {
      ptx::add(own + across * target.row_stride + down, value * keep_scale);
    }
  });
}

// Puts a warp's dS where the others can read it.
template <class T, int kKeys, int kSteps>
__device__ __forceinline__ void share_rows(Tile<T, kKeys, kTileQueries>& tile,
                                           const uint32_t (&rows)[kSteps][4], int row,
                                           uint32_t first) {
  const int own_lane = ptx::fresh_lane();
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    tile.store_left(rows[step], row, first + 16 * step, own_lane);
}

// The fp32 sums of a tile's grad_query. They lie as fragments do, so that a warp's accesses are
// dense.
template <int kSize>
class QuerySums {
 public:
  static constexpr int kFloats = kTileQueries * kSize;

  __device__ static QuerySums of(const AttentionBackward& params, int share, int64_t tile) {
    const int64_t tiles = int64_t{params.problem.batch} * params.problem.heads * params.query_tiles;
    return {params.query_sums + ((params.shares > 0 ? share * tiles : 0) + tile) * kFloats};
  }

  float* first;

  // The 16 queries from `row`, and the columns from `col`.
  template <int kGroups>
  __device__ __forceinline__ void add(const float (&values)[kGroups][4], int row, int col) const {
    float* own = first + row * kSize + col * 16 + ptx::fresh_lane() * kLaneStride;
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

  __device__ __forceinline__ void add_to(Accumulator<kSize>& values, int row) const {
    const float* own = first + row * kSize + lane() * kLaneStride;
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

// Writes the sums of the first `cols` columns over the first `rows`. At each exchange a lane hands
// over half of the groups that it still has, so every lane ends with a part of the result.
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

// Scales and writes a warp's 16 rows from `row`, and their sum if a bias wants it.
template <class T, int kGroups>
__device__ __forceinline__ void store_gradient(float (&values)[kGroups][4], float factor,
                                               const HeadGradient& target, Head head, int row,
                                               int length) {
  if (row >= length) return;
  const Heads& rows = target.rows;
  for_each_element(values, [&](float& value, int, int) { value *= factor; });
  store_rows(values, rows.row<T>(head.batch, head.index, row), rows.row_stride, length - row,
             rows.size);
  if (target.sums.data == nullptr) return;
  float* sums = target.sums.row<float>(head.batch, head.index, row / HeadGradient::kSummedRows);
  store_column_sums(values, sums, length - row, rows.size);
}

template <class T, int kGroups>
__device__ __forceinline__ void store_key_gradients(float (&grad_key)[kGroups][4],
                                                    float (&grad_value)[kGroups][4],
                                                    const AttentionBackward& params, Head key_head,
                                                    int key) {
  const AttentionProblem& problem = params.problem;
  const auto keep_scale = static_cast<float>(problem.dropout.keep_scale);
  store_gradient<T>(grad_key, keep_scale * problem.scale, params.grad_key, key_head, key,
                    problem.keys);
  store_gradient<T>(grad_value, keep_scale, params.grad_value, key_head, key, problem.keys);
}

// How many blocks' worth of work each key head is.
template <int kKeys>
__host__ __device__ int key_parts(const AttentionBackward& params) {
  return params.shares > 0 ? params.shares : (params.problem.keys + kKeys - 1) / kKeys;
}

}  // namespace torch_ext::cuda::attention
