#include "ops/common/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

namespace torch_ext {
namespace {

struct Dimension {
  int64_t stride, size;

  bool operator==(const Dimension&) const = default;
};

std::vector<Dimension> long_dimensions(const View& view) {
  std::vector<Dimension> dimensions;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (view.sizes[i] > 1) dimensions.push_back({.stride = view.strides[i], .size = view.sizes[i]});
  }
  return dimensions;
}

bool is_empty(const View& view) {
  return std::ranges::count(view.sizes, 0) > 0;
}

int64_t last_element(const View& view) {
  int64_t last = view.start;
  for (const auto [stride, size] : long_dimensions(view)) last += stride * (size - 1);
  return last;
}

// Whether each stride exceeds the extent of all dimensions with smaller strides, as in any slice of
// a dense tensor. If so, no two elements overlap.
bool is_nested(std::vector<Dimension> dimensions) {
  std::ranges::sort(dimensions, {}, &Dimension::stride);
  int64_t reach = 0;
  for (const auto [stride, size] : dimensions) {
    if (stride <= reach) return false;
    reach += stride * (size - 1);
  }
  return true;
}

std::vector<int64_t> sorted_elements(const View& view) {
  std::vector<int64_t> elements{view.start};
  for (const auto [stride, size] : long_dimensions(view)) {
    const size_t count = elements.size();
    for (int64_t i = 1; i < size; ++i) {
      for (size_t j = 0; j < count; ++j) elements.push_back(elements[j] + i * stride);
    }
  }
  std::ranges::sort(elements);
  return elements;
}

}  // namespace

bool overlaps_itself(const View& view) {
  const std::vector<Dimension> dimensions = long_dimensions(view);
  if (is_empty(view) || is_nested(dimensions)) return false;
  if (std::ranges::count(dimensions, 0, &Dimension::stride) > 0) return true;
  const std::vector<int64_t> elements = sorted_elements(view);
  return std::ranges::adjacent_find(elements) != elements.end();
}

bool overlap_partly(const View& a, const View& b) {
  if (is_empty(a) || last_element(a) < b.start || last_element(b) < a.start) return false;
  if (std::vector<Dimension> both = long_dimensions(a); both == long_dimensions(b)) {
    if (a.start == b.start) return false;
    both.push_back({.stride = std::abs(a.start - b.start), .size = 2});
    if (is_nested(both)) return false;
  }
  const std::vector<int64_t> of_a = sorted_elements(a);
  return std::ranges::any_of(sorted_elements(b), [&](int64_t element) {
    return std::ranges::binary_search(of_a, element);
  });
}

}  // namespace torch_ext
