// Cheap addressing for the persistent LSTM, in which a thread stays on one hidden unit.
#pragma once

#include "params/lstm_persistent.h"

namespace torch_ext::cuda {

// One hidden unit's column of a matrix. The row index and the row stride are 32-bit, so an address
// takes one multiply-add.
template <class T>
class Column {
 public:
  __device__ Column(T* matrix, int cols, int unit)
      : first_(matrix + unit), row_bytes_(cols * sizeof(T)) {}

  template <class Void>
  __device__ Column(const Strided<Void>& matrix, int unit)
      : first_(static_cast<T*>(matrix.data) + unit * matrix.col_stride),
        row_bytes_(matrix.row_stride * sizeof(T)) {}

  __device__ T& operator[](uint32_t row) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return *reinterpret_cast<T*>(reinterpret_cast<Byte*>(first_) + uint64_t{row} * row_bytes_);
  }

  // For a matrix whose rows hold four gates of `cols` columns each.
  __device__ T& operator()(uint32_t row, int gate) const {
    return (*this)[row * kLstmGates + gate];
  }

 private:
  T* first_;
  uint32_t row_bytes_;
};

}  // namespace torch_ext::cuda
