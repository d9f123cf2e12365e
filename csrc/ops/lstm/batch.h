// The layout of an LSTM's batch: which row of its working tensors holds each step of each sequence.
#pragma once

#include <span>

#include "ops/common/call.h"

namespace torch_ext {

// Rows are time-major. On a GPU the batch stays padded, and the kernels skip the padding. On the
// CPU it is packed as in a PackedSequence: sequences are sorted longest first, and a step has rows
// only for those that are still running.
class LstmBatch {
 public:
  // `lengths` is optional. Its values are checked here if it is on the host, or else by the
  // kernels.
  LstmBatch(Call& call, const char* lengths_name, const Tensor& lengths, int64_t steps,
            int64_t size);

  const int64_t steps, size;

  int64_t rows() const { return starts_.back(); }
  // The rows of one time step.
  Tensor at_step(const Tensor& rows, int64_t step) const;
  // The part of a [size, features] state whose sequences have a row at `step`.
  Tensor running(const Tensor& state, int64_t step) const;
  // The lengths as int64, on the device; undefined if no row is padding.
  const Tensor& lengths() const { return lengths_; }
  // [size, 1], true for the padding at `step`; undefined if no row is padding.
  Tensor padding_at(int64_t step) const;

  // From [steps, size, features] to rows, and back with zeros in the padding.
  Tensor to_rows(const Tensor& padded) const;
  Tensor to_rows_without_padding(const Tensor& padded) const;  // zeroes any padding rows
  Tensor to_padded(const Tensor& rows) const;

  // A dense copy of [layers * directions, size, features] states in the packed order, and back.
  Tensor sort(const Tensor& states, ScalarType type) const;
  Tensor unsort(const Tensor& states, ScalarType type) const;

 private:
  void pack(std::span<const int64_t> lengths);

  std::vector<int64_t> starts_;  // the first row of each step, and the end
  Tensor lengths_;
  Tensor order_, positions_;  // if packed: each sequence's and each row's place in the padded batch
};

}  // namespace torch_ext
