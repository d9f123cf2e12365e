// Guards against tensors that have a shape but no elements in memory, which would crash a kernel.
#pragma once

#include "ops/common/call.h"

namespace torch_ext {

// Checks that `tensor` is strided and, unless the call is on meta tensors, that its storage holds
// all its elements. Call's checks of a device or of indices include this one.
void check_data(const Call& call, std::string_view name, const Tensor& tensor);

// Turns a ZeroTensor, which autograd may pass as a gradient, into real zeros. Returns any other
// tensor unchanged.
Tensor materialised(const Tensor& tensor);

}  // namespace torch_ext
