// The ops of the residual norms: total = residual + dropout(input), and its layer norm or RMSNorm.
#include <vector>

#include "ops/common/registry.h"
#include "ops/norm/norm.h"

namespace torch_ext {
namespace {

const char* name_of(bool is_layer_norm) {
  return is_layer_norm ? "dropout_add_layer_norm" : "dropout_add_rms_norm";
}

void check_has_rows(const Call& call, const char* name, const Tensor& tensor) {
  call.check(tensor.dim() > 0, name, " must have at least 1 dimension, but has 0");
}

// The kernels mix fp32 and the 16-bit types freely, and fp64 with nothing.
void check_mixes(const Call& call, const char* name, ScalarType type) {
  call.check(is_float(type) && opmath_type(type) == call.opmath, name, " must be ",
             call.type == at::kDouble ? "float64" : "float16, bfloat16 or float32", " beside ",
             Spelled{call.type}, ", but is ", Spelled{type});
}

void check_like(const Call& call, const char* name, const Tensor& tensor, const Tensor& first,
                const char* meaning) {
  call.check_device(name, tensor);
  check_mixes(call, name, tensor.scalar_type());
  call.check_sizes(name, tensor, first.sym_sizes(), meaning);
}

Tensor check_weights(const Call& call, const char* name, const OptionalTensor& weights,
                     const Tensor& first) {
  if (!weights) return {};
  call.check_device(name, *weights);
  call.check(is_float(weights->scalar_type()), name, " must have a float type, but is ",
             Spelled{weights->scalar_type()});
  call.check_sizes(name, *weights, {first.sym_size(-1)}, "the last size of input");
  return *weights;
}

// Returns out, which has the total's type, or with `widens_out` at least fp32. Then come `totals`
// copies of the total, from 0 to 2. If there are any, rstd follows, and a layer norm's mean.
std::vector<Tensor> residual_norm_forward(const Tensor& input, const Tensor& residual,
                                          const OptionalTensor& weight, const OptionalTensor& bias,
                                          const OptionalTensor& seeds, double p, double eps,
                                          bool is_layer_norm, bool widens_out, int64_t totals) {
  Call call(name_of(is_layer_norm), "input", input);
  check_has_rows(call, "input", input);
  check_like(call, "residual", residual, input, "that of input");
  const Tensor gamma = check_weights(call, "weight", weight, input);
  const Tensor beta = check_weights(call, "bias", bias, input);
  call.check(is_layer_norm || !bias, "bias must be None, but is a tensor");
  const DropoutSource dropout = check_dropout(call, "p", p, or_undefined(seeds));
  check_eps(call, eps);
  call.check(totals >= 0 && totals <= 2, "totals must be 0, 1 or 2, but is ", totals);

  const ScalarType total_type = c10::promoteTypes(call.type, residual.scalar_type());
  const auto full = [&](ScalarType type) { return call.empty(input.sym_sizes(), type); };
  const auto per_row = [&] { return call.empty(per_row_sizes(input, 1), call.opmath); };
  const Tensor out = full(widens_out ? call.opmath : total_type);
  const Tensor copy = totals == 2 ? full(total_type) : Tensor();
  const bool lends_out = totals == 0 && out.scalar_type() == total_type;
  const Norm norm{.x = lends_out ? out : full(total_type),
                  .dims = 1,
                  .gamma = gamma,
                  .mean = is_layer_norm ? per_row() : Tensor(),
                  .rstd = per_row()};
  if (!call.is_meta()) {
    call.log("row kernel");
    norm_forward(call, norm, beta, eps, out, {input, residual, dropout, copy});
  }
  if (totals == 0) return {out};
  std::vector<Tensor> results{out, norm.x};
  if (totals == 2) results.push_back(copy);
  results.push_back(norm.rstd);
  if (is_layer_norm) results.push_back(norm.mean);
  return results;
}

// Returns total's gradient, which is also the residual's. Then come those that are asked for: the
// input's, in `input_type`, and the weight's and the bias's, in opmath. `grad_total` is what
// reaches total around the norm.
std::vector<Tensor> residual_norm_backward(const Tensor& grad_out, const OptionalTensor& grad_total,
                                           const Tensor& total, const Tensor& rstd,
                                           const OptionalTensor& mean, const OptionalTensor& weight,
                                           const OptionalTensor& seeds, double p,
                                           std::optional<ScalarType> input_type, bool wants_weight,
                                           bool wants_bias) {
  Call call(name_of(mean.has_value()), "total", total);
  check_has_rows(call, "total", total);
  check_like(call, "grad_out", grad_out, total, "that of total");
  if (grad_total) check_like(call, "grad_total", *grad_total, total, "that of total");
  const auto check_statistic = [&](const char* name, const Tensor& statistic) {
    call.check_type(name, statistic, call.opmath);
    call.check_sizes(name, statistic, per_row_sizes(total, 1), "one for each row of total");
    return statistic;
  };
  const Norm norm{.x = total,
                  .dims = 1,
                  .gamma = check_weights(call, "weight", weight, total),
                  .mean = mean ? check_statistic("mean", *mean) : Tensor(),
                  .rstd = check_statistic("rstd", rstd)};
  if (input_type) check_mixes(call, "input_type", *input_type);
  call.check(mean || !wants_bias, "wants_bias must be False, but is True");
  const DropoutSource dropout = check_dropout(call, "p", p, or_undefined(seeds));

  std::vector<Tensor> results;
  const auto add_result = [&](Sizes sizes, ScalarType type) {
    return results.emplace_back(call.empty(sizes, type));
  };
  NormGradients gradients{.dx = add_result(total.sym_sizes(), call.type),
                          .residual_grad = or_undefined(grad_total),
                          .dropout = dropout};
  if (input_type) gradients.dinput = add_result(total.sym_sizes(), *input_type);
  if (wants_weight) gradients.dgamma = add_result({total.sym_size(-1)}, call.opmath);
  if (wants_bias) gradients.dbeta = add_result({total.sym_size(-1)}, call.opmath);
  if (!call.is_meta()) {
    call.log("row kernel");
    norm_backward(call, norm, grad_out, gradients);
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define<residual_norm_forward>(
      library,
      "residual_norm_forward(Tensor input, Tensor residual, Tensor? weight, Tensor? bias, "
      "Tensor? seeds, float p, float eps, bool is_layer_norm, bool widens_out, int totals) "
      "-> Tensor[]");
  define<residual_norm_backward>(
      library,
      "residual_norm_backward(Tensor grad_out, Tensor? grad_total, Tensor total, Tensor rstd, "
      "Tensor? mean, Tensor? weight, Tensor? seeds, float p, ScalarType? input_type, "
      "bool wants_weight, bool wants_bias) -> Tensor[]");
}

}  // namespace torch_ext
