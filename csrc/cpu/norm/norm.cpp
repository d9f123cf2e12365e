// RMSNorm and layer norm, forward and backward, by the formulas in params/norm.h.
//
// A thread takes whole rows, so every pass after the first finds its row in cache. A residual
// connection is one more such pass. In backward a thread takes whole splits, each a fixed range of
// rows, so dgamma does not depend on the number of threads.
#include "params/norm.h"

#include <cmath>
#include <optional>

#include "cpu/common/dropout.h"
#include "cpu/common/launch.h"
#include "cpu/common/prefetch.h"
#include "cpu/common/vector.h"
#include "cpu/norm/quantise.h"

namespace torch_ext::cpu {
namespace {

template <class W>
Buffer<W> read_weights(const ConstRows& weights, int64_t cols, W if_absent) {
  auto values = buffer<W>(cols);
  if (weights) {
    widen(weights, {0, 0, cols}, values.get());
  } else {
    std::fill_n(values.get(), cols, if_absent);
  }
  return values;
}

// Layer norm's passes touch more rows than RMSNorm's, which leaves no room in L1 for the next ones.
template <size_t kOperands, bool kLayerNorm>
using NormPrefetcher = Prefetcher<kOperands, kLayerNorm ? Cache::L2 : Cache::L1>;

template <class T, bool kLayerNorm, class W = opmath_t<T>>
[[gnu::flatten]] void forward(const NormForward& params, int64_t first_row, int64_t end_row) {
  const int64_t cols = params.cols;
  const auto gammas = read_weights<W>(params.gamma, cols, 1);
  const auto betas = read_weights<W>(params.beta, kLayerNorm ? cols : 0, 0);
  const W *gamma = gammas.get(), *beta = betas.get();
  Reader<T> read(params.x, cols);
  Writer<T> write(params.y, cols);
  Writer<T> write_copy(params.add.total_copy, cols);
  const NormPrefetcher<2, kLayerNorm> prefetcher(cols, params.x, params.y);
  std::optional<DropoutAdder<T>> add;
  if (const ResidualAdd& of = params.add) {
    add.emplace(DropoutAdd{params.rows, cols, of.input, of.residual, of.dropout, of.total}, cols);
  }

  for (int64_t row = first_row; row < end_row; ++row) {
    if (add) (*add)({row, 0, cols});
    const T* x = read({row, 0, cols});
    write_copy({row, 0, cols}, [&](T* copy) { std::copy_n(x, cols, copy); });
    const auto prefetch = prefetcher.template after<2>({row, 0, cols});
    W mean = 0;
    if constexpr (kLayerNorm) {
      mean = sum_of<W>(cols, [=](auto at) { return at.load(x); }) / cols;
      static_cast<W*>(params.mean)[row] = mean;
    }
    const auto centred = [=](auto at) {
      return kLayerNorm ? at.load(x) - Vec<W>(mean) : at.load(x);
    };
    const auto square = [=](auto at) {
      prefetch(at, 0);
      return centred(at) * centred(at);
    };
    const W variance = sum_of<W>(cols, square) / cols;
    const W rstd = 1 / std::sqrt(variance + static_cast<W>(params.eps));
    static_cast<W*>(params.rstd)[row] = rstd;

    write({row, 0, cols}, [&](T* y) {
      for_each_vector<W>(cols, [=](auto at) {
        prefetch(at, 1);
        const Vec<W> scaled = centred(at) * Vec<W>(rstd) * at.load(gamma);
        at.store(y, kLayerNorm ? scaled + at.load(beta) : scaled);
      });
    });
  }
}

template <class T, bool kLayerNorm>
class Backward {
  using W = opmath_t<T>;

 public:
  explicit Backward(const NormBackward& params)
      : params_(params),
        cols_(params.cols),
        gamma_(read_weights<W>(params.gamma, cols_, 1)),
        scratch_(buffer<W>(kLayerNorm || params.dx.dtype == Dtype::Byte ? cols_ : 0)),
        read_x_(params.x, cols_),
        read_dy_(params.dy, cols_),
        read_residual_(params.residual_grad, cols_),
        write_(params.dx, cols_),
        prefetcher_(cols_, params.x, params.dy, params.dx) {
    if (!params.dinput) return;
    const ConstRows dx{params.dx.data, params.dx.dtype, params.dx.col_stride, params.dx.layout};
    drop_.emplace(DropoutAdd{params.rows, cols_, dx, {}, params.dropout, params.dinput}, cols_);
  }

  [[gnu::flatten]] void run_split(int64_t split) {
    W* dgamma = params_.dgamma_partials.row<W>(split);
    W* dbeta = kLayerNorm ? params_.dbeta_partials.row<W>(split) : nullptr;
    std::fill_n(dgamma, cols_, 0);
    if constexpr (kLayerNorm) std::fill_n(dbeta, cols_, 0);
    const auto first_row = [&](int64_t index) { return params_.rows * index / params_.splits; };
    for (int64_t row = first_row(split), end = first_row(split + 1); row < end; ++row) {
      run_row({row, 0, cols_}, dgamma, dbeta);
      if (drop_) (*drop_)({row, 0, cols_});
    }
  }

 private:
  void run_row(Segment segment, W* dgamma, W* dbeta) {
    const T *x = read_x_(segment), *dy = read_dy_(segment);
    const W* gamma = gamma_.get();
    const Vec<W> mean(kLayerNorm ? static_cast<const W*>(params_.mean)[segment.row] : 0);
    const Vec<W> rstd(static_cast<const W*>(params_.rstd)[segment.row]);
    const auto u = [=](auto at) { return (kLayerNorm ? at.load(x) - mean : at.load(x)) * rstd; };
    const auto v = [=](auto at) { return at.load(dy) * at.load(gamma); };
    const auto prefetch = prefetcher_.template after<2>(segment);

    const auto accumulate_partials = [&](auto at) {
      prefetch(at, 0);
      const Vec<W> dy_u = at.load(dy) * u(at);
      at.store(dgamma, at.load(dgamma) + dy_u);
      if constexpr (kLayerNorm) at.store(dbeta, at.load(dbeta) + at.load(dy));
      return dy_u * at.load(gamma);
    };
    const W mean_uv = sum_of<W>(cols_, accumulate_partials) / cols_;
    // v goes through memory so that v - mean(v) is not an FMA. In a row of one element that must be
    // exactly zero: an FMA would leave the rounding error of v, and rstd would magnify it.
    W* rounded_v = scratch_.get();
    const auto keep_v = [=](auto at) {
      at.store(rounded_v, v(at));
      return v(at);
    };
    const Vec<W> mean_v(kLayerNorm ? sum_of<W>(cols_, keep_v) / cols_ : 0);

    const T* residual = read_residual_(segment);
    const auto dx = [&](auto at) {
      prefetch(at, 1);
      const Vec<W> centred_v = kLayerNorm ? at.load(rounded_v) - mean_v : v(at);
      const Vec<W> d = (centred_v - u(at) * Vec<W>(mean_uv)) * rstd;
      return residual != nullptr ? d + at.load(residual) : d;
    };
    if constexpr (!kLayerNorm) {
      // Saturation hides NaN and infinity from a loss scaler. Adding 0 * dx reports them in dgamma.
      const auto dx_reporting_nan = [&](auto at) {
        const Vec<W> d = dx(at);
        at.store(dgamma, at::vec::fmadd(d, Vec<W>(0), at.load(dgamma)));
        return d;
      };
      if (params_.dx.dtype == Dtype::Byte)
        return write_codes(segment.row, dx_reporting_nan, mean_uv);
    }
    write_(segment,
           [&](T* out) { for_each_vector<W>(cols_, [&](auto at) { at.store(out, dx(at)); }); });
  }

  template <class Dx>
  void write_codes(int64_t row, const Dx& dx, W mean_uv) {
    const Quantisation& quantisation = params_.quantisation;
    uint8_t* codes = params_.dx.row<uint8_t>(row);
    if (quantisation.row_scales == nullptr) {
      return quantise(quantisation, quantisation.scale.get<W>(), dx, cols_, codes);
    }
    W* kept = scratch_.get();
    const W amax = max_of<W>(cols_, [&](auto at) {
      const Vec<W> value = dx(at);
      at.store(kept, value);
      return value.abs();
    });
    const W scale = row_scale(quantisation.format, amax, mean_uv);
    static_cast<W*>(quantisation.row_scales)[row] = scale;
    quantise(
        quantisation, scale, [=](auto at) { return at.load(kept); }, cols_, codes);
  }

  const NormBackward& params_;
  int64_t cols_;
  Buffer<W> gamma_, scratch_;
  Reader<T> read_x_, read_dy_, read_residual_;
  Writer<T> write_;
  NormPrefetcher<3, kLayerNorm> prefetcher_;
  std::optional<DropoutAdder<T>> drop_;  // from dx to dinput
};

// Calls body.operator()<T, kLayerNorm>().
template <class Params, class Body>
void dispatch_norm(const Params& params, Body body) {
  dispatch_keeping_bfloat16(params.dtype(), [&]<class T> {
    if (params.mean != nullptr) {
      body.template operator()<T, true>();
    } else {
      body.template operator()<T, false>();
    }
  });
}

}  // namespace

template <>
void launch(const NormForward& params) {
  parallel_rows(params.rows, params.cols, [&](int64_t first_row, int64_t end_row) {
    dispatch_norm(params, [&]<class T, bool kLayerNorm> {
      forward<T, kLayerNorm>(params, first_row, end_row);
    });
  });
}

template <>
void launch(const NormBackward& params) {
  const int64_t split_size = params.rows / params.splits * params.cols;
  parallel_rows(params.splits, split_size, [&](int64_t first_split, int64_t end_split) {
    dispatch_norm(params, [&]<class T, bool kLayerNorm> {
      Backward<T, kLayerNorm> worker(params);
      for (int64_t split = first_split; split < end_split; ++split) worker.run_split(split);
    });
  });
}

}  // namespace torch_ext::cpu
