#include "ops/norm/norm.h"

#include <ATen/ops/sum.h>

#include <algorithm>

#include "params/norm.h"

namespace torch_ext {
namespace {

ConstRows read_weights(Call& call, const Norm& norm, const Tensor& weights) {
  if (!weights.defined()) return {};
  const ScalarType type = norm.x.scalar_type();
  return call.read(call.dense(weights, weights.scalar_type() == type ? type : opmath_type(type)),
                   norm.dims);
}

// How many splits the dgamma reduction has: enough to occupy the device, and few enough that their
// partials are small beside the input. The count, and so the result, does not depend on the number
// of CPU threads.
int64_t count_splits(const Call& call, const Extent& extent, int64_t element_size) {
  const auto [rows, cols] = extent;
  if (call.device.is_cpu()) {
    return std::min(ceil_div(rows, 32), std::max<int64_t>(16, (1 << 20) / cols));
  }
  const int64_t blocks_per_sm = std::clamp<int64_t>(32768 / (cols * element_size), 1, 4);
  return std::min(ceil_div(rows, 4), blocks_per_sm * device::multiprocessor_count(call.device));
}

}  // namespace

void norm_forward(Call& call, const Norm& norm, const Tensor& beta, double eps, const Tensor& y) {
  const auto [rows, cols] = Extent(norm.x, norm.dims);
  if (cols == 0) {
    norm.rstd.fill_(1 / std::sqrt(eps));
    if (norm.mean.defined()) norm.mean.zero_();
  }
  call.launch(NormForward{.rows = rows,
                          .cols = cols,
                          .x = call.read(norm.x, norm.dims),
                          .gamma = read_weights(call, norm, norm.gamma),
                          .beta = read_weights(call, norm, beta),
                          .eps = eps,
                          .y = Call::write(y, norm.dims),
                          .mean = norm.mean.defined() ? norm.mean.mutable_data_ptr() : nullptr,
                          .rstd = norm.rstd.mutable_data_ptr()});
}

void norm_backward(Call& call, const Norm& norm, const Tensor& dy, const NormGradients& gradients) {
  const Extent extent(norm.x, norm.dims);
  const bool is_layer_norm = norm.mean.defined();
  const ScalarType opmath = opmath_type(norm.x.scalar_type());
  const int64_t splits = norm.x.numel() > 0 ? count_splits(call, extent, norm.x.element_size()) : 0;
  const Tensor dgamma_partials = call.empty({splits, extent.cols}, opmath);
  const Tensor dbeta_partials =
      is_layer_norm ? call.empty({splits, extent.cols}, opmath) : Tensor();
  call.launch(
      NormBackward{.rows = extent.rows,
                   .cols = extent.cols,
                   .dy = call.read(dy, norm.dims),
                   .x = call.read(norm.x, norm.dims),
                   .gamma = read_weights(call, norm, norm.gamma),
                   .mean = is_layer_norm ? call.dense(norm.mean, opmath).const_data_ptr() : nullptr,
                   .rstd = call.dense(norm.rstd, opmath).const_data_ptr(),
                   .residual_grad = call.read(gradients.residual_grad, norm.dims),
                   .dx = Call::write(gradients.dx, norm.dims),
                   .quantisation = gradients.quantisation,
                   .splits = splits,
                   .dgamma_partials = Call::write(dgamma_partials),
                   .dbeta_partials = Call::write(dbeta_partials)});

  const auto add_up = [&](const Tensor& total, const Tensor& partials) {
    if (!total.defined()) return;
    Tensor flat = total.view({extent.cols});
    at::sum_out(flat, partials, 0);
  };
  add_up(gradients.dgamma, dgamma_partials);
  add_up(gradients.dbeta, dbeta_partials);
}

}  // namespace torch_ext
