// RMSNorm and layer norm, backward: dx = (v - u * mean(u * v) - mean(v)) * rstd, with
// u = (x - mean) * rstd and v = dy * gamma.
//
// A block is one share: it walks rows with a grid stride and keeps each in registers, so dy and x
// are read once and dx, or its codes, written once. Its part of dgamma stays in registers to the
// end.
#include "cuda/common/row_group.cuh"
#include "cuda/norm/quantise.cuh"
#include "cuda/norm/weights.cuh"
#include "params/norm.h"

// Whether a block asks its next aligned rows into L2, so that memory stays busy while it computes.
#ifndef TORCH_EXT_TUNE_NORM_PREFETCHES
#define TORCH_EXT_TUNE_NORM_PREFETCHES 0  // sweep: 1
#endif

namespace torch_ext::cuda {

enum class Norm { Rms, Layer };

// A block's sums down the columns, for one chunk of them.
template <class W, class Group>
struct ColumnSums {
  static constexpr int kPacks = Group::kPacks;

  Values<W> packs[kPacks] = {};

  // A long row leaves the sums no room to stay: each chunk's go to memory at once.
  __device__ __forceinline__ void flush(const Rows& shares, const Group& group, Span chunk,
                                        bool is_first_row) {
    const Row<W> share(shares, blockIdx.x, chunk);
    group.for_each_pack([&](int pack, int col) {
      const Pack<W> before = is_first_row ? Pack<W>{} : share.load(col);
      share.store(col, generate([&](int i) { return before[i] + packs[pack][i]; }));
      packs[pack] = {};
    });
  }

  __device__ __forceinline__ bool has_nan() const {
    bool found = false;
#pragma unroll
    for (const Values<W>& pack : packs) {
      for (const W sum : pack.elements) found |= sum != sum;
    }
    return found;
  }

  // Adds the block's row groups in order, and writes the share.
  __device__ __forceinline__ void finish(const Rows& shares, int cols) const {
    __shared__ W staged[kPack][kSharedBlockThreads];
    const Row<W, Group::kAligned> share(shares, blockIdx.x, {0, cols});
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      Values<W> total = packs[pack];
      if (blockDim.y > 1) {
        __syncthreads();  // the last pack has been read
        for (int i = 0; i < kPack; ++i) staged[i][thread] = total[i];
        __syncthreads();
#pragma unroll 1
        for (int group = 1; threadIdx.y == 0 && group < blockDim.y; ++group) {
          total =
              generate([&](int i) { return total[i] + staged[i][group * blockDim.x + thread]; });
        }
      }
      if (threadIdx.y == 0) share.store(Group::col(pack), total);
    }
  }
};

// One row's inputs, and the sweeps over them.
template <class T, class Group, Norm kNorm>
class BackwardRow {
  using W = opmath_t<T>;
  static constexpr int kPacks = Group::kPacks;

 public:
  __device__ BackwardRow(const NormBackward& params, const Group& group)
      : params_(params),
        group_(group),
        mean_(kNorm == Norm::Layer ? static_cast<const W*>(params.mean)[group.row] : 0),
        // A row group with no row adds zeros to the column sums, whatever row 0 holds.
        rstd_(group.has_row ? static_cast<const W*>(params.rstd)[group.row] : 0) {
    if (!group.has_row) mean_ = 0;
  }

  // The first sweep: finds the row's means, and adds its terms to the column sums.
  __device__ __forceinline__ void sum(ColumnSums<W, Group>& dgamma, ColumnSums<W, Group>& dbeta) {
    W sum_uv = 0, sum_v = 0;
    group_.for_each_chunk([&](Span chunk) {
      load(chunk);
      W chunk_uv = 0, chunk_v = 0;
      group_.for_each_pack([&](int pack, int col) {
        const auto gamma = load_weights<T, Group::kAligned>(params_.gamma, chunk, col, 1);
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          const W dy = dy_[pack][i], dy_u = dy * u(pack, i);
          dgamma.packs[pack][i] += dy_u;
          chunk_uv += dy_u * gamma[i];
          if constexpr (kNorm == Norm::Layer) {
            dbeta.packs[pack][i] += dy;
            chunk_v += dy * gamma[i];
          }
        }
      });
      sum_uv += chunk_uv;
      sum_v += chunk_v;
      if (group_.is_long()) {
        const bool is_first_row = group_.row == blockIdx.x;
        dgamma.flush(params_.dgamma_shares, group_, chunk, is_first_row);
        if (kNorm == Norm::Layer) dbeta.flush(params_.dbeta_shares, group_, chunk, is_first_row);
      }
    });
    mean_uv_ = group_.sum(sum_uv) / static_cast<W>(params_.cols);
    if constexpr (kNorm == Norm::Layer) mean_v_ = group_.sum(sum_v) / static_cast<W>(params_.cols);
  }

  // A later sweep: calls start(chunk)(col, dx) for each pack of each chunk. A dx that is not finite
  // makes its column of `witness` NaN, since zero times it is added there.
  template <class Start>
  __device__ __forceinline__ void for_each_dx(Start start,
                                              ColumnSums<W, Group>* witness = nullptr) {
    group_.for_each_chunk([&](Span chunk) {
      if (group_.is_long()) load(chunk);
      const auto body = start(chunk);
      group_.for_each_pack([&](int pack, int col) {
        if (col >= chunk.cols) return;
        const auto gamma = load_weights<T, Group::kAligned>(params_.gamma, chunk, col, 1);
        const auto dx = generate([&](int i) {
          return (centred_v(dy_[pack][i], gamma[i]) - u(pack, i) * mean_uv_) * rstd_;
        });
        if (witness != nullptr) {
          Values<W>& sums = witness->packs[pack];
          sums = generate([&](int i) { return fma(dx[i], W{0}, sums[i]); });
        }
        body(col, dx);
      });
      if (witness != nullptr && group_.is_long() && witness->has_nan()) {
        witness->flush(params_.dgamma_shares, group_, chunk, /*is_first_row=*/false);
      }
    });
  }

  __device__ __forceinline__ W own_scale() {
    W largest = 0;
    for_each_dx([&](Span) {
      return [&](int, const Values<W>& dx) {
        for (const W value : dx.elements) largest = fmax(largest, fabs(value));
      };
    });
    return row_scale(params_.quantisation.format, group_.max(largest), mean_uv_);
  }

 private:
  __device__ __forceinline__ void load(Span chunk) {
    group_.load(params_.x, chunk, x_);
    group_.load(params_.dy, chunk, dy_);
  }

  __device__ __forceinline__ W u(int pack, int i) const {
    return (x_[pack][i] - mean_) * rstd_;
  }

  // Fused, the product's rounding error would be all that is left in a row of one element, and
  // rstd would magnify it.
  __device__ __forceinline__ W centred_v(W dy, W gamma) const {
    return kNorm == Norm::Layer ? unfused_product(dy, gamma) - mean_v_ : dy * gamma;
  }

  const NormBackward& params_;
  const Group& group_;
  W mean_, rstd_;
  W mean_uv_ = 0, mean_v_ = 0;
  Pack<T> x_[kPacks], dy_[kPacks];
};

// Calls write(row group, row, dgamma) for each of the block's rows, once its means are known.
template <class T, class Group, Norm kNorm, class Write>
__device__ __forceinline__ void walk_rows(const NormBackward& params, Write write) {
  ColumnSums<opmath_t<T>, Group> dgamma, dbeta;
  for (int64_t row_block = blockIdx.x; row_block * blockDim.y < params.rows;
       row_block += gridDim.x) {
    if constexpr (TORCH_EXT_TUNE_NORM_PREFETCHES && Group::kAligned) {
      const Group next(params, row_block + gridDim.x);
      next.template prefetch<T>(params.x);
      next.template prefetch<T>(params.dy);
    }
    const Group group(params, row_block);
    BackwardRow<T, Group, kNorm> row(params, group);
    row.sum(dgamma, dbeta);
    write(group, row, dgamma);
  }
  if (Group(params, 0).is_long()) return;
  dgamma.finish(params.dgamma_shares, params.cols);
  if constexpr (kNorm == Norm::Layer) dbeta.finish(params.dbeta_shares, params.cols);
}

template <class T, class Group>
__global__ __launch_bounds__(kMaxRowGroupThreads) void rms_norm_backward(
    const __grid_constant__ NormBackward params) {
  walk_rows<T, Group, Norm::Rms>(params, [&](const auto& group, auto& row, auto&) {
    row.for_each_dx([&](Span chunk) {
      const auto target = group.template part_of<T>(params.dx, chunk);
      return [=](int col, const auto& dx) { target.store(col, dx); };
    });
  });
}

template <class T, class Group>
__global__ __launch_bounds__(kMaxRowGroupThreads) void rms_norm_backward_quantised(
    const __grid_constant__ NormBackward params) {
  using W = opmath_t<T>;
  const Quantisation& quantisation = params.quantisation;
  const Encoder encode(quantisation.format);
  walk_rows<T, Group, Norm::Rms>(params, [&](const auto& group, auto& row, auto& dgamma) {
    const bool is_rowwise = quantisation.row_scales != nullptr;
    const W scale = is_rowwise ? row.own_scale() : quantisation.scale.get<W>();
    if (is_rowwise && group.is_leader())
      static_cast<W*>(quantisation.row_scales)[group.row] = scale;

    const Scaler<W> scaled(scale, quantisation.divide);
    const W offset = quantisation.offset.get<W>();
    const auto write_codes = [&](Span chunk) {
      const auto target = group.template part_of<uint8_t>(params.dx, chunk);
      return [=](int col, const auto& dx) {
        const auto values = generate([&](int i) { return encodable(scaled(dx[i]) + offset); });
        target.store(col, encode(values));
      };
    };
    row.for_each_dx(write_codes, /*witness=*/&dgamma);  // codes can hide NaN and infinity
  });
}

template <class T, class Group>
__global__ __launch_bounds__(kMaxRowGroupThreads) void layer_norm_backward(
    const __grid_constant__ NormBackward params) {
  walk_rows<T, Group, Norm::Layer>(params, [&](const auto& group, auto& row, auto&) {
    row.for_each_dx([&](Span chunk) {
      const auto residual_grad = group.template part_of<T>(params.residual_grad, chunk);
      const auto target = group.template part_of<T>(params.dx, chunk);
      return [=](int col, const auto& dx) {
        const Pack<T> residual = residual_grad.load(col);
        target.store(col, generate([&](int i) { return dx[i] + residual[i]; }));
      };
    });
  });
}

template <>
Status launch(const NormBackward& params, Stream stream) {
  const auto start = [&](void (*kernel)(NormBackward), int packs) {
    kernel<<<params.shares, row_group_block(params.cols, packs), 0, stream>>>(params);
  };
  return dispatch(params.x.dtype, [&]<class T> {
    if (params.mean != nullptr) {
      // It has a second sum for each column, and so half the columns.
      choose_row_group<T, (kPacksPerThread<T> + 1) / 2>(
          [&]<class Group> { start(layer_norm_backward<T, Group>, Group::kPacks); }, params.cols,
          params.x, params.dy, params.dx, params.residual_grad);
      return;
    }
    choose_row_group<T, kPacksPerThread<T>>(
        [&]<class Group> {
          const bool is_quantised = params.dx.dtype == Dtype::Byte;
          start(is_quantised ? rms_norm_backward_quantised<T, Group> : rms_norm_backward<T, Group>,
                Group::kPacks);
        },
        params.cols, params.x, params.dy, params.dx);
  });
}

}  // namespace torch_ext::cuda
