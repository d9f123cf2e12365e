#include "ops/norm/norm.h"

#include <ATen/ops/sum.h>

#include <algorithm>

#include "params/norm.h"

namespace torch_ext {
namespace {

// Converts the weights only if the kernel for `params` cannot read them as they are.
template <class Params>
ConstRows read_weights(Call& call, const Params& params, const Norm& norm, const Tensor& weights) {
  if (!weights.defined()) return {};
  const ScalarType type = weights.scalar_type();
  const bool is_mixed = params.dtype() == Dtype::Float32 && !params.is_plain_rms_norm();
  const bool is_readable = kernel_type(type) == params.dtype() || (is_mixed && type != at::kDouble);
  return call.read(call.dense(weights, is_readable ? type : opmath_type(norm.x.scalar_type())),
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

void check_eps(const Call& call, double eps) {
  // As in PyTorch, eps may be negative.
  call.check(!std::isnan(eps), "eps must be a number, but is ", eps);
}

at::SymDimVector per_row_sizes(const Tensor& x, int64_t dims) {
  at::SymDimVector sizes(x.sym_sizes());
  std::fill(sizes.end() - dims, sizes.end(), 1);
  return sizes;
}

void norm_forward(Call& call, const Norm& norm, const Tensor& beta, double eps, const Tensor& y,
                  const Residual& add) {
  const auto [rows, cols] = Extent(norm.x, norm.dims);
  if (cols == 0) {
    norm.rstd.fill_(1 / std::sqrt(eps));
    if (norm.mean.defined()) norm.mean.zero_();
  }
  NormForward params{.rows = rows,
                     .cols = cols,
                     .x = call.read(norm.x, norm.dims),
                     .eps = eps,
                     .y = Call::write(y, norm.dims),
                     .mean = norm.mean.defined() ? norm.mean.mutable_data_ptr() : nullptr,
                     .rstd = norm.rstd.mutable_data_ptr()};
  if (add.input.defined()) {
    params.add = {.input = call.read(add.input),
                  .residual = call.read(add.residual),
                  .dropout = add.dropout.describe(call),
                  .total = Call::write(norm.x),
                  .total_copy = Call::write(add.x_copy)};
  }
  params.gamma = read_weights(call, params, norm, norm.gamma);
  params.beta = read_weights(call, params, norm, beta);
  call.launch(params);
}

void norm_backward(Call& call, const Norm& norm, const Tensor& dy, const NormGradients& gradients) {
  const Extent extent(norm.x, norm.dims);
  const bool is_layer_norm = norm.mean.defined();
  const ScalarType opmath = opmath_type(norm.x.scalar_type());
  const int64_t splits = norm.x.numel() > 0 ? count_splits(call, extent, norm.x.element_size()) : 0;
  const bool has_partials = gradients.dgamma.defined() || gradients.dbeta.defined();
  const auto partials_for = [&](const Tensor& total) {
    // A single split's partials are the total.
    const bool is_total = splits == 1 && total.defined() && total.scalar_type() == opmath;
    return is_total ? total.view({1, extent.cols}) : call.empty({splits, extent.cols}, opmath);
  };
  const Tensor dgamma_partials = has_partials ? partials_for(gradients.dgamma) : Tensor();
  const Tensor dbeta_partials =
      has_partials && is_layer_norm ? partials_for(gradients.dbeta) : Tensor();
  NormBackward params{
      .rows = extent.rows,
      .cols = extent.cols,
      .dy = call.read(dy, norm.dims),
      .x = call.read(norm.x, norm.dims),
      .mean = is_layer_norm ? call.dense(norm.mean, opmath).const_data_ptr() : nullptr,
      .rstd = call.dense(norm.rstd, opmath).const_data_ptr(),
      .residual_grad = call.read(gradients.residual_grad, norm.dims),
      .dx = Call::write(gradients.dx, norm.dims),
      .quantisation = gradients.quantisation,
      .splits = splits,
      .dgamma_partials = Call::write(dgamma_partials),
      .dbeta_partials = Call::write(dbeta_partials),
      .dinput = Call::write(gradients.dinput),
      .dropout = gradients.dropout.describe(call)};
  params.gamma = read_weights(call, params, norm, norm.gamma);
  call.launch(params);

  const auto add_up = [&](const Tensor& total, const Tensor& partials) {
    if (!total.defined() || total.is_alias_of(partials)) return;
    Tensor flat = total.view({extent.cols});
    if (total.scalar_type() == opmath) {
      at::sum_out(flat, partials, 0);
    } else {
      flat.copy_(partials.sum(0));  // sum_out would round each partial first
    }
  };
  add_up(gradients.dgamma, dgamma_partials);
  add_up(gradients.dbeta, dbeta_partials);
}

}  // namespace torch_ext
