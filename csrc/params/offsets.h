// A packed batch's offsets, or the ends of groups, as the caller gave them.
#pragma once

#include "params/rows.h"

namespace torch_ext {

struct Offsets {
  const void* data = nullptr;
  int64_t stride = 1;
  bool is_int64 = false;  // or else int32

  TORCH_EXT_HOST_DEVICE int64_t operator[](int64_t index) const {
    return is_int64 ? static_cast<const int64_t*>(data)[index * stride]
                    : static_cast<const int32_t*>(data)[index * stride];
  }
};

}  // namespace torch_ext
