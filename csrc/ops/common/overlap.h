// Memory-overlap tests for `out=` arguments. They are exact, so views that interleave without
// sharing an element do not count as overlapping.
#pragma once

#include <cstdint>
#include <span>

namespace torch_ext {

// Strides and the start count elements.
struct View {
  int64_t start;
  std::span<const int64_t> sizes, strides;

  template <class Tensor>
  static View of(const Tensor& tensor) {
    const auto address = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
    return {.start = address / tensor.element_size(),
            .sizes = tensor.sizes(),
            .strides = tensor.strides()};
  }
};

bool overlaps_itself(const View& view);

// For views of one shape and type: whether they share memory other than element for element.
bool overlap_partly(const View& a, const View& b);

}  // namespace torch_ext
