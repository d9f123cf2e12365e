// How a kernel sees a tensor: as rows of equally spaced elements.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define TORCH_EXT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TORCH_EXT_HOST_DEVICE inline
#endif

namespace torch_ext {

// Byte is the type of boolean masks and of 8-bit quantised values.
enum class Dtype { Float16, BFloat16, Float32, Float64, Byte };

// The type that arithmetic on T runs in. Comments call a tensor of this type "opmath".
template <class T>
using opmath_t = std::conditional_t<std::is_same_v<T, double>, double, float>;

TORCH_EXT_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// Maps a row's index to its offset in elements. Holds the tensor's leading dimensions, coalesced
// where their strides allow.
struct RowLayout {
  static constexpr int kMaxDims = 5;

  int dims = 1;
  int64_t sizes[kMaxDims] = {};  // innermost first
  int64_t strides[kMaxDims] = {};

  TORCH_EXT_HOST_DEVICE int64_t offset(int64_t row) const {
    auto index = static_cast<uint64_t>(row);
    uint64_t offset = 0;
    int dim = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; dim < dims - 1; ++dim) {
      const uint64_t outer = index / sizes[dim];
      offset += (index - outer * sizes[dim]) * strides[dim];
      index = outer;
    }
    return static_cast<int64_t>(offset + index * strides[dim]);
  }
};

// A strided tensor seen as [rows, cols]. Strides count elements. An absent operand has null data.
template <class Void>
struct BasicRows {
  Void* data = nullptr;
  Dtype dtype = Dtype::Byte;
  int64_t col_stride = 1;
  RowLayout layout;

  TORCH_EXT_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  TORCH_EXT_HOST_DEVICE T* row(int64_t index) const {
    return static_cast<T*>(data) + layout.offset(index);
  }
};

using Rows = BasicRows<void>;
using ConstRows = BasicRows<const void>;

}  // namespace torch_ext
