// Where each step of each sequence lies among the rows that an LSTM works on.
#pragma once

#include <span>

#include "ops/common/call.h"

namespace torch_ext {

// Rows go step by step. On a device every step has the whole batch, and the kernels skip the
// padding. On the CPU, where the lengths can be read, the sequences are sorted longest first and a
// step has only those that still run, so no work goes into padding.
class LstmBatch {
 public:
  // Checks lengths that are on the host. They are optional.
  LstmBatch(Call& call, const char* lengths_name, const Tensor& lengths, int64_t steps,
            int64_t size);

  const int64_t steps, size;

  int64_t rows() const { return starts_.back(); }
  // A step's part of a tensor of rows, and of a state.
  Tensor at_step(const Tensor& rows, int64_t step) const;
  Tensor running(const Tensor& state, int64_t step) const;
  // int64, on the device; undefined if no row is padding.
  const Tensor& lengths() const { return lengths_; }
  // [size, 1], true for the padding at `step`; undefined likewise.
  Tensor padding_at(int64_t step) const;

  // From [steps, size, features] to rows, and back with zeros in the padding.
  Tensor to_rows(const Tensor& padded) const;
  Tensor to_rows_without_padding(const Tensor& padded) const;
  Tensor to_padded(const Tensor& rows) const;

  // A dense copy of [slots, size, features] states in the order of the rows, and back.
  Tensor sort(const Tensor& states, ScalarType type) const;
  Tensor unsort(const Tensor& states, ScalarType type) const;

 private:
  void pack(std::span<const int64_t> lengths);

  std::vector<int64_t> starts_;  // the first row of each step, and the end
  Tensor lengths_;
  Tensor order_, positions_;  // if packed: each sequence's and each row's place in the padded batch
};

}  // namespace torch_ext
