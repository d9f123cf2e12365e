#include "ops/common/gemm.h"

#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include <climits>

namespace torch_ext {
namespace {

// cuBLAS takes the leading dimension as an int, and ATen passes it on without making a copy.
bool overflows_leading_dimension(const Tensor& matrix) {
  return std::max(matrix.stride(-1), matrix.stride(-2)) > INT_MAX && !matrix.is_contiguous();
}

Tensor as_operand(const Tensor& matrix, ScalarType type) {
  return (overflows_leading_dimension(matrix) ? matrix.contiguous() : matrix).to(type);
}

// Picks the ATen call. `a` and `b` must already have the type from gemm_operand_type.
void multiply(Tensor out, const Tensor& a, const Tensor& b, const Tensor& addend) {
  const ScalarType type = out.scalar_type();
  const bool widens = type != a.scalar_type();
  if (out.dim() == 3 && addend.is_same(out) && !widens) {
    out.baddbmm_(a, b);
  } else if (out.dim() == 3 && addend.defined()) {
    const Tensor product = gemm(type, a, b);
    addend.is_same(out) ? out.add_(product) : out.copy_(product.add_(addend));
  } else if (out.dim() == 3) {
    widens ? at::bmm_out(out, a, b, type) : at::bmm_out(out, a, b);
  } else if (addend.defined()) {
    widens ? at::addmm_out(out, addend.sizes() == out.sizes() ? addend : addend.expand_as(out), a,
                           b, type)
           : at::addmm_out(out, addend, a, b);
  } else {
    widens ? at::mm_out(out, a, b, type) : at::mm_out(out, a, b);
  }
}

}  // namespace

ScalarType gemm_operand_type(c10::Device device, ScalarType type) {
  // ATen has no product with a wider result on the CPU, none for bf16 before Ampere, and none for
  // fp16 if allow_fp16_accumulation is set.
  const bool upcasts = device.is_cpu() ||
                       (type == at::kBFloat16 && device::compute_capability(device) < 80) ||
                       (type == at::kHalf && at::globalContext().allowFP16AccumulationCuBLAS());
  return upcasts ? opmath_type(type) : type;
}

void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& addend) {
  if (out.numel() == 0) return;
  if (a.size(-1) == 0) {
    addend.defined() ? out.copy_(addend) : out.zero_();
    return;
  }
  const ScalarType type = gemm_operand_type(a.device(), a.scalar_type());
  if (c10::elementSize(type) > out.itemsize()) {
    out.copy_(gemm(type, a, b, addend));
  } else if (overflows_leading_dimension(out)) {
    out.copy_(gemm(out.scalar_type(), a, b, addend));
  } else {
    multiply(out, as_operand(a, type), as_operand(b, type),
             addend.defined() ? addend.to(out.scalar_type()) : addend);
  }
}

Tensor gemm(ScalarType result_type, const Tensor& a, const Tensor& b, const Tensor& addend) {
  at::DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  const Tensor out = a.new_empty(sizes, result_type);
  gemm_into(out, a, b, addend);
  return out;
}

}  // namespace torch_ext
