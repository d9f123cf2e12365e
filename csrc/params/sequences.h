// Where each batch item's queries, or keys, lie in a [batch, heads, rows, head dim] tensor.
#pragma once

#include "params/rows.h"

namespace torch_ext {

// The rows [offset, offset + length) at one index of the tensor's batch dimension.
template <class Index>
struct Sequence {
  Index batch, offset, length;
};

// The sequences of a padded batch: each item has its own index in the batch dimension, and all of
// its rows. A mask hides the padding.
template <class Index>
class Sequences {
 public:
  Sequences() = default;
  explicit Sequences(Index length) : length_(length) {}

  TORCH_EXT_HOST_DEVICE Sequence<Index> operator[](Index item) const { return {item, 0, length_}; }

  // An upper bound on the lengths, which sizes grids and scratch memory.
  TORCH_EXT_HOST_DEVICE Index max_length() const { return length_; }

  // The size of the tensor's dimension of rows.
  TORCH_EXT_HOST_DEVICE Index rows() const { return length_; }

  // Where a sequence's row `index` lies in a dense [batch, heads, rows] tensor. The softmax
  // statistics are laid out so, and dropout counts its rows so.
  TORCH_EXT_HOST_DEVICE int64_t dense_row(Index item, Index head, Index heads, Index index) const {
    const Sequence<Index> sequence = (*this)[item];
    return int64_t{sequence.batch * heads + head} * rows() + (sequence.offset + index);
  }

 private:
  Index length_ = 0;
};

}  // namespace torch_ext
