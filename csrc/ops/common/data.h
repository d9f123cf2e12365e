// Tensors that have a shape but no elements in memory, which a kernel must never be given.
#pragma once

#include "ops/common/call.h"

namespace torch_ext {

// That `tensor` is strided and, unless the call is on meta tensors, that its storage holds all its
// elements. Call's checks of a device or of indices include this one.
void check_data(const Call& call, std::string_view name, const Tensor& tensor);

// Real zeros for a ZeroTensor, which autograd may pass as a gradient. Any other tensor as it is.
Tensor materialised(const Tensor& tensor);

}  // namespace torch_ext
