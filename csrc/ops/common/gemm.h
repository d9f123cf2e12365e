// Matrix products through ATen, summed in fp32. Operands are matrices, or batches of them; the
// result has their type or the opmath one.
#pragma once

#include "ops/common/call.h"

namespace torch_ext {

// The type in which the device multiplies matrices of `type`. Loops convert to it once, beforehand.
ScalarType gemm_operand_type(c10::Device device, ScalarType type);

// out = a b + addend. The addend is optional and broadcasts; it may be `out` itself.
void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& addend = {});

Tensor gemm(ScalarType result_type, const Tensor& a, const Tensor& b, const Tensor& addend = {});

}  // namespace torch_ext
