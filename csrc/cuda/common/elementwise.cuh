// The division of work for elementwise kernels: each thread takes one pack of 8 elements.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/row.cuh"

namespace torch_ext::cuda {

constexpr int kElementwiseThreads = 256;

// The row and first column of this thread's pack. The kernel must return if `row` is past the end.
struct PackPosition {
  int64_t row, col, cols;

  template <class Params>
  __device__ explicit PackPosition(const Params& params) : cols(params.cols) {
    const uint64_t pack = uint64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x;
    const uint64_t packs_per_row = (static_cast<uint64_t>(cols) + kPack - 1) / kPack;
    row = pack < packs_per_row ? 0 : pack / packs_per_row;
    col = (pack - row * packs_per_row) * kPack;
  }

  // A row may hold several parts of `cols` columns each, such as an LSTM's gates. `part` picks one.
  __device__ Span span(int part = 0) const {
    return {part * cols + col, static_cast<int>(min(cols - col, int64_t{kPack}))};
  }

  template <class T, class Void>
  __device__ __forceinline__ Pack<T> load(const BasicRows<Void>& rows, int part = 0) const {
    return Row<T>(rows, row, span(part)).load(0);
  }

  template <class T, class Contents>
  __device__ __forceinline__ void store(const Rows& rows, const Contents& contents,
                                        int part = 0) const {
    Row<T>(rows, row, span(part)).store(0, contents);
  }
};

// A one-dimensional grid is enough: it covers 2^39 packs, more than any GPU's memory holds.
template <class Params>
void launch_elementwise(void (*kernel)(Params), const Params& params, Stream stream) {
  const int64_t packs = params.rows * ceil_div(params.cols, kPack);
  kernel<<<ceil_div(packs, kElementwiseThreads), kElementwiseThreads, 0, stream>>>(params);
}

}  // namespace torch_ext::cuda
