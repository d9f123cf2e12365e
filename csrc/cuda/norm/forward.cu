// RMSNorm and layer norm, forward: y = (x - mean) * rstd * gamma + beta.
//
// A row group holds its row in registers, so x is read once and y written once. Layer norm takes
// the variance in a second pass, as mean((x - mean)^2), so a large mean causes no cancellation.
#include "cuda/common/row_group.cuh"
#include "cuda/norm/weights.cuh"
#include "params/norm.h"

namespace torch_ext::cuda {

template <class T, class Group, bool kLayerNorm>
__device__ __forceinline__ void normalise(const NormForward& params) {
  using W = opmath_t<T>;
  const Group group(params, blockIdx.x);
  Pack<T> x[Group::kPacks];

  // The mean of term(x) over the row. The first pass also loads x.
  const auto mean_of = [&](bool is_first_pass, auto term) {
    W sum = 0;
    group.for_each_chunk([&](Span chunk) {
      if (is_first_pass || group.is_long()) group.load(params.x, chunk, x);
      W chunk_sum = 0;
      group.for_each_pack([&](int pack, int col) {
        // Columns past the end load as zero. The first pass has term(0) = 0, so it needs no mask.
        const int count = is_first_pass ? kPack : cols_before(chunk.cols, col);
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          if (i < count) chunk_sum += term(x[pack][i]);
        }
      });
      sum += chunk_sum;
    });
    return group.sum(sum) / static_cast<W>(params.cols);
  };

  const W mean = kLayerNorm ? mean_of(true, [](W value) { return value; }) : 0;
  const W variance = mean_of(!kLayerNorm, [&](W value) { return (value - mean) * (value - mean); });
  const W rstd = 1 / sqrt(variance + static_cast<W>(params.eps));
  if (group.is_leader()) {
    if constexpr (kLayerNorm) static_cast<W*>(params.mean)[group.row] = mean;
    static_cast<W*>(params.rstd)[group.row] = rstd;
  }

  group.for_each_chunk([&](Span chunk) {
    if (group.is_long()) group.load(params.x, chunk, x);
    const auto target = group.template part_of<T>(params.y, chunk);
    group.for_each_pack([&](int pack, int col) {
      const auto gamma = load_weights<T, Group::kAligned>(params.gamma, chunk, col, 1);
      auto y = generate([&](int i) { return (x[pack][i] - mean) * rstd * gamma[i]; });
      if constexpr (kLayerNorm) {
        const auto beta = load_weights<T, Group::kAligned>(params.beta, chunk, col, 0);
        y = generate([&](int i) { return y[i] + beta[i]; });
      }
      target.store(col, y);
    });
  });
}

template <class T, class Group>
__global__ __launch_bounds__(kMaxRowGroupThreads) void rms_norm_forward(
    const __grid_constant__ NormForward params) {
  normalise<T, Group, false>(params);
}

template <class T, class Group>
__global__ __launch_bounds__(kMaxRowGroupThreads, 1) void layer_norm_forward(
    const __grid_constant__ NormForward params) {
  normalise<T, Group, true>(params);
}

template <>
Status launch(const NormForward& params, Stream stream) {
  return dispatch(params.x.dtype, [&]<class T> {
    const auto start = [&]<class Group> {
      const bool is_layer_norm = params.mean != nullptr;
      Group::launch(is_layer_norm ? layer_norm_forward<T, Group> : rms_norm_forward<T, Group>,
                    params, stream);
    };
    choose_row_group<T, kPacksPerThread<T>>(start, params.cols, params.x, params.y);
  });
}

}  // namespace torch_ext::cuda
