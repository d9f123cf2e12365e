// GEMMs through ATen, with fp32 accumulation. Operands are matrices, or batches of them. The result
// has their type or its opmath type.
#pragma once

#include "ops/common/call.h"

namespace torch_ext {

// The type in which the device multiplies matrices of `type`. A loop of GEMMs should convert its
// weights to this type once, beforehand.
ScalarType gemm_operand_type(c10::Device device, ScalarType type);

// out = a b + addend. The addend is optional and broadcasts; it may be `out` itself.
void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& addend = {});

Tensor gemm(ScalarType result_type, const Tensor& a, const Tensor& b, const Tensor& addend = {});

}  // namespace torch_ext
