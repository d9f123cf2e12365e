// The RMSNorm ops: forward, the plain and quantised backward passes, and dequantisation.
#include <ATen/ExpandUtils.h>

#include <cmath>

#include "ops/common/data.h"
#include "ops/common/registry.h"
#include "ops/norm/norm.h"

namespace torch_ext {
namespace {

void check_trailing(const Call& call, const char* name, Sizes sizes, const char* x_name,
                    const Tensor& x) {
  const auto dims = std::ssize(sizes);
  call.check(dims >= 1 && dims <= x.dim() && sizes == x.sym_sizes().slice(x.dim() - dims), name,
             " must match one or more trailing dimensions of ", x_name, ", whose shape is ",
             x.sym_sizes(), ", but has shape ", sizes);
}

int64_t check_gamma(const Call& call, const Tensor& gamma, const Tensor& x) {
  call.check_type_or_opmath("gamma", gamma);
  check_trailing(call, "gamma", gamma.sym_sizes(), "x", x);
  return gamma.dim();
}

// With `shape`, this follows torch.nn.functional.rms_norm: its argument names, and an optional
// weight. Without it, gamma is required and gives the normalised shape.
std::tuple<Tensor, Tensor> rms_norm_forward(const Tensor& x, const OptionalTensor& weight,
                                            at::OptionalSymIntArrayRef shape, double eps) {
  Call call(shape ? "rms_norm" : "rms_norm_forward", shape ? "input" : "x", x);
  const Tensor gamma = or_undefined(weight);
  if (shape) {
    check_trailing(call, "normalized_shape", *shape, "input", x);
    if (gamma.defined()) {
      call.check_type_or_opmath("weight", gamma);
      call.check_sizes("weight", gamma, *shape, "normalized_shape");
    }
  }
  const int64_t dims = shape ? std::ssize(*shape) : check_gamma(call, gamma, x);
  check_eps(call, eps);

  const Tensor y = call.empty(x.sym_sizes()),
               rstd = call.empty(per_row_sizes(x, dims), call.opmath);
  if (call.is_meta()) return {y, rstd};
  call.log("row kernel");
  norm_forward(call, {.x = x, .dims = dims, .gamma = gamma, .rstd = rstd}, {}, eps, y);
  return {y, rstd};
}

Norm check_backward(const Call& call, const Tensor& dy, const Tensor& x, const Tensor& rstd,
                    const Tensor& gamma, int64_t dims) {
  call.check_tensor("dy", dy, x.sym_sizes(), "that of x");
  call.check_type("rstd", rstd, call.opmath);
  const at::SymDimVector sizes = per_row_sizes(x, dims);
  call.check_sizes("rstd", rstd,
                   Sizes(sizes).slice(0, std::clamp(rstd.dim(), x.dim() - dims, x.dim())),
                   "the leading dimensions of x, with or without trailing ones");
  return {.x = x, .dims = dims, .gamma = gamma, .rstd = rstd};
}

NormGradients allocate_gradients(const Call& call, const Norm& norm, ScalarType dx_type) {
  const Sizes sizes = norm.x.sym_sizes();
  return {.dx = call.empty(sizes, dx_type),
          .dgamma = call.empty(sizes.slice(sizes.size() - norm.dims), call.opmath)};
}

// Without gamma, `dims` tells how many dimensions were normalised.
std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& rstd,
                                             const OptionalTensor& gamma, int64_t dims) {
  Call call("rms_norm_backward", "x", x);
  if (gamma) dims = check_gamma(call, *gamma, x);
  call.check(dims >= 1 && dims <= x.dim(), "dims must be between 1 and ", x.dim(), ", but is ",
             dims);
  const Norm norm = check_backward(call, dy, x, rstd, or_undefined(gamma), dims);
  const NormGradients gradients = allocate_gradients(call, norm, call.type);
  if (!call.is_meta()) {
    call.log("row kernel");
    norm_backward(call, norm, dy, gradients);
  }
  return {gradients.dx, gradients.dgamma};
}

// HiFloat8 is stored as uint8.
CodeFormat check_format(const Call& call, const char* name, ScalarType storage) {
  switch (storage) {
    case at::kChar: return CodeFormat::Int8;
    case at::kByte: return CodeFormat::HiFloat8;
    case at::kFloat8_e4m3fn: return CodeFormat::E4M3;
    case at::kFloat8_e5m2: return CodeFormat::E5M2;
    default:
      call.fail(c10::str(name, " must be int8, HiFloat8, float8_e4m3fn or float8_e5m2, but is ",
                         Spelled{storage}));
  }
}

void check_scalar(const Call& call, const char* name, const Tensor& scalar) {
  call.check(holds(scalar.sym_numel().sym_eq(1)), name, " must have one element, but has shape ",
             scalar.sym_sizes());
  if (!scalar.is_cpu()) call.check_device(name, scalar);
}

void check_scale_type(const Call& call, const char* name, const Tensor& scale) {
  check_data(call, name, scale);
  call.check(is_float(scale.scalar_type()), name, " must have a float type, but is ",
             Spelled{scale.scalar_type()});
}

void check_offset(const Call& call, const char* name, const OptionalTensor& offset) {
  if (!offset) return;
  call.check_indices(name, *offset);
  check_scalar(call, name, *offset);
}

ScalarArgument read_scalar(Call& call, const OptionalTensor& scalar) {
  if (!scalar) return {};
  if (scalar->is_cpu()) return {.on_host = scalar->to(call.opmath).item<double>()};
  return {.on_device = call.dense(*scalar, call.opmath).const_data_ptr()};
}

ScalarArgument read_scale(Call& call, const char* name, const Tensor& scale) {
  const ScalarArgument scalar = read_scalar(call, scale);
  if (scale.is_cpu()) {
    call.check(scalar.on_host > 0 && std::isfinite(scalar.on_host), name,
               " must be positive and finite in ", Spelled{call.opmath}, ", but is ",
               scale.item<double>());
  }
  return scalar;
}

std::tuple<Tensor, Tensor> rms_norm_backward_quant(const Tensor& dy, const Tensor& x,
                                                   const Tensor& rstd, const Tensor& gamma,
                                                   const Tensor& scale,
                                                   const OptionalTensor& offset, bool div_mode,
                                                   ScalarType storage) {
  Call call("rms_norm_backward_quant", "x", x);
  const Norm norm = check_backward(call, dy, x, rstd, gamma, check_gamma(call, gamma, x));
  const CodeFormat format = check_format(call, "dst_type", storage);
  check_scale_type(call, "scale_x", scale);
  check_scalar(call, "scale_x", scale);
  check_offset(call, "offset_x", offset);

  NormGradients gradients = allocate_gradients(call, norm, storage);
  if (!call.is_meta()) {
    gradients.quantisation = {.format = format,
                              .divide = div_mode,
                              .scale = read_scale(call, "scale_x", scale),
                              .offset = read_scalar(call, offset)};
    call.log("row kernel");
    norm_backward(call, norm, dy, gradients);
  }
  return {gradients.dx, gradients.dgamma};
}

std::tuple<Tensor, Tensor, Tensor> rms_norm_backward_quant_rowwise(const Tensor& dy,
                                                                   const Tensor& x,
                                                                   const Tensor& rstd,
                                                                   const Tensor& gamma,
                                                                   ScalarType storage) {
  Call call("rms_norm_backward_quant_rowwise", "x", x);
  const Norm norm = check_backward(call, dy, x, rstd, gamma, check_gamma(call, gamma, x));
  const CodeFormat format = check_format(call, "dst_type", storage);

  NormGradients gradients = allocate_gradients(call, norm, storage);
  const Tensor scales = call.empty(per_row_sizes(x, norm.dims), call.opmath);
  if (!call.is_meta()) {
    if (gamma.numel() == 0) scales.fill_(1);
    gradients.quantisation = {.format = format, .row_scales = scales.mutable_data_ptr()};
    call.log("row kernel");
    norm_backward(call, norm, dy, gradients);
  }
  return {gradients.dx, gradients.dgamma, scales};
}

Tensor dequantize(const Tensor& codes, const Tensor& scale, const OptionalTensor& offset,
                  bool div_mode, ScalarType dtype) {
  Call call("dequantize", "codes", codes, dtype);
  const CodeFormat format = check_format(call, "codes", codes.scalar_type());
  check_scale_type(call, "scale", scale);
  const bool is_one_scale = scale.sym_numel() == 1;
  if (is_one_scale) {
    check_scalar(call, "scale", scale);
  } else {
    call.check_device("scale", scale);
    call.check(
        scale.dim() == codes.dim() && at::is_expandable_to(scale.sym_sizes(), codes.sym_sizes()),
        "scale must have one element, or the rank of codes and broadcast to its shape ",
        codes.sym_sizes(), ", but has shape ", scale.sym_sizes());
  }
  check_offset(call, "offset", offset);

  const Tensor out = call.empty(codes.sym_sizes());
  if (call.is_meta()) return out;
  const int64_t dims = is_one_scale && codes.is_contiguous() ? codes.dim() : 1;
  const auto [rows, cols] = Extent(codes, dims);
  Dequantise params{.rows = rows,
                    .cols = cols,
                    .codes = call.read(codes, dims),
                    .format = format,
                    .divide = div_mode,
                    .offset = read_scalar(call, offset),
                    .out = Call::write(out, dims)};
  if (!is_one_scale) {
    params.scales = call.read(call.dense(scale, call.opmath).expand(codes.sizes()));
  } else {
    // Only a 0-d scale must be positive and finite. Any other may be the row-wise scale of a single
    // row, which is NaN if that row was not finite.
    params.scale = scale.dim() == 0 ? read_scale(call, "scale", scale) : read_scalar(call, scale);
  }
  call.log("row kernel");
  call.launch(params);
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define<rms_norm_forward>(library,
                           "rms_norm_forward(Tensor x, Tensor? gamma, SymInt[]? shape, "
                           "float eps) -> (Tensor, Tensor)");
  define<rms_norm_backward>(library,
                            "rms_norm_backward(Tensor dy, Tensor x, Tensor rstd, Tensor? gamma, "
                            "int dims=1) -> (Tensor, Tensor)");
  define<rms_norm_backward_quant>(
      library,
      "rms_norm_backward_quant(Tensor dy, Tensor x, Tensor rstd, Tensor gamma, Tensor scale_x, "
      "Tensor? offset_x, bool div_mode, ScalarType storage) -> (Tensor, Tensor)");
  define<rms_norm_backward_quant_rowwise>(
      library,
      "rms_norm_backward_quant_rowwise(Tensor dy, Tensor x, Tensor rstd, Tensor gamma, "
      "ScalarType storage) -> (Tensor, Tensor, Tensor)");
  define<dequantize>(library,
                     "dequantize(Tensor codes, Tensor scale, Tensor? offset, bool div_mode, "
                     "ScalarType dtype) -> Tensor");
}

}  // namespace torch_ext
