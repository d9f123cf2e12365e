#pragma once

#include <ATen/core/Tensor.h>

#include "params/offsets.h"

namespace torch_ext {

// Of a vector in int32 or int64.
inline Offsets offsets_of(const at::Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor.stride(0), tensor.scalar_type() == at::kLong};
}

}  // namespace torch_ext
