// RMSNorm and layer norm, forward: y = (x - mean) * rstd * gamma + beta, optionally after
// x = residual + dropout(input).
//
// A row group holds its row in registers, so each operand is read or written once, unless the row
// is too long for them. Layer norm takes the variance in a second pass, as mean((x - mean)^2), so a
// large mean causes no cancellation.
#include "cuda/common/row_group.cuh"
#include "cuda/norm/operands.cuh"
#include "params/norm.h"

namespace torch_ext::cuda {

// Writes the row's total, and leaves its last chunk in x. That is rounded as it is in memory, so
// the statistics are those of the x that backward reads.
template <class T, class Group>
__device__ __forceinline__ void add_residual(const NormForward& params, const Group& group,
                                             Pack<T> (&x)[Group::kPacks]) {
  constexpr Norm kNorm = Norm::Residual;
  const ResidualAdd& add = params.add;
  const bool stores_total = add.total.data != params.y.data || group.is_long();
  group.for_each_chunk([&](Span chunk) {
    // Widening a 16-bit operand stalls until it arrives. The residual is more often fp32, so
    // loading it first keeps both loads in flight.
    Pack<T> input[Group::kPacks];
    load_packs<kNorm>(group, add.residual, chunk, x);
    load_packs<kNorm>(group, add.input, chunk, input);
    const Kept kept = draw_chunk(add.dropout, group, chunk);
    group.for_each_pack([&](int pack, int) {
      const auto factors = kept.factors(pack, opmath_t<T>{1});
      const auto total = generate([&](int i) { return input[pack][i] * factors[i] + x[pack][i]; });
      x[pack] = round_to<T, kNorm>(add.total.dtype, total);
    });
    const auto total = [&](int pack, int) { return x[pack]; };
    if (stores_total) store_packs<T, kNorm>(group, add.total, chunk, total);
    if (add.total_copy) store_packs<T, kNorm>(group, add.total_copy, chunk, total);
  });
}

template <class T, class Group, Norm kNorm>
__device__ __forceinline__ void normalise(const NormForward& params) {
  using W = opmath_t<T>;
  constexpr bool kIsPlain = kNorm == Norm::PlainRms;
  const Group group(params, blockIdx.x);
  Pack<T> x[Group::kPacks];
  const bool adds = !kIsPlain && params.add;
  if (adds) add_residual(params, group, x);

  // The mean of term(x) over the row. The first pass also loads x, unless it has just been added
  // up. In a long row each thread reads back only what it wrote itself.
  const auto mean_of = [&](bool is_first_pass, auto term) {
    W sum = 0;
    group.for_each_chunk([&](Span chunk) {
      if ((is_first_pass && !adds) || group.is_long()) load_packs<kNorm>(group, params.x, chunk, x);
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

  const bool is_layer_norm = !kIsPlain && params.mean != nullptr;
  const W mean = is_layer_norm ? mean_of(true, [](W value) { return value; }) : 0;
  const W variance = mean_of(kIsPlain, [&](W value) { return (value - mean) * (value - mean); });
  const W rstd = 1 / sqrt(variance + static_cast<W>(params.eps));
  if (group.is_leader()) {
    if (is_layer_norm) static_cast<W*>(params.mean)[group.row] = mean;
    static_cast<W*>(params.rstd)[group.row] = rstd;
  }

  group.for_each_chunk([&](Span chunk) {
    if (group.is_long()) load_packs<kNorm>(group, params.x, chunk, x);
    store_packs<T, kNorm>(group, params.y, chunk, [&](int pack, int col) {
      const auto gamma = load_weights<T, kNorm, Group::kAligned>(params.gamma, chunk, col, 1);
      auto y = generate([&](int i) { return (x[pack][i] - mean) * rstd * gamma[i]; });
      if constexpr (!kIsPlain) {
        const auto beta = load_weights<T, kNorm, Group::kAligned>(params.beta, chunk, col, 0);
        y = generate([&](int i) { return y[i] + beta[i]; });
      }
      return y;
    });
  });
}

template <class T, class Group>
__global__ __launch_bounds__(kMaxRowGroupThreads) void rms_norm_forward(
    const __grid_constant__ NormForward params) {
  normalise<T, Group, Norm::PlainRms>(params);
}

template <class T, class Group>
__global__ __launch_bounds__(kMaxRowGroupThreads, 1) void residual_norm_forward(
    const __grid_constant__ NormForward params) {
  normalise<T, Group, Norm::Residual>(params);
}

template <>
Status launch(const NormForward& params, Stream stream) {
  return dispatch(params.dtype(), [&]<class T> {
    const auto start = [&]<class Group> {
      if (params.is_plain_rms_norm()) {
        return Group::launch(rms_norm_forward<T, Group>, params, stream);
      }
      // With unaligned 16-bit rows, two operands of four packs would take too many registers.
      using Smaller = std::conditional_t<Group::kAligned, Group,
                                         RowGroup<std::min(Group::kPacks, 2), RowKind::Any>>;
      Smaller::launch(residual_norm_forward<T, Smaller>, params, stream);
    };
    const ResidualAdd& add = params.add;
    choose_row_group<T, kPacksPerThread<T>>(start, params.cols, params.x, params.y, add.input,
                                            add.residual, add.total_copy);
  });
}

}  // namespace torch_ext::cuda
