// Where each batch item's queries and keys lie in a [batch, heads, rows, head dim] tensor.
//
// In a padded batch each item has its own index in the batch dimension, and all of its rows; a mask
// hides the padding. In a packed batch that dimension is 1, and the items follow each other along
// the rows. Either way the kernels work on one Item at a time, and do not know which it came from.
#pragma once

#include "params/offsets.h"
#include "params/window.h"

namespace torch_ext {

// The rows [offset, offset + length).
template <class Index>
struct Sequence {
  Index offset, length;
};

template <class Index>
struct Item {
  Index batch;  // its index in the batch dimension
  Sequence<Index> queries, keys;
  Window<Index> window;

  // Dropout's row for a query, where the tensor has `rows` of them. Dropout counts an item after
  // another, and a head after another in each. So a packed batch's mask depends on nothing but the
  // lengths, and with equal lengths it is the padded batch's.
  TORCH_EXT_HOST_DEVICE int64_t dropout_row(Index rows, Index heads, Index head,
                                            Index query) const {
    return (int64_t{batch} * rows + queries.offset) * heads + int64_t{head} * queries.length +
           query;
  }
};

template <class Index>
struct Sequences {
  // A packed batch ends with two items more: the queries past the last offset, which see no key,
  // and then the keys past the last offset, which no query sees. So all those rows get zeros.
  static constexpr int kTrailingItems = 2;

  Index count;                 // of sequences, not counting the trailing items
  Index query_rows, key_rows;  // of the tensors
  Index max_queries, max_keys;
  // In a packed batch, it counts from the diagonal that ends at each item's last query and key.
  Window<Index> window;
  Offsets query_offsets, key_offsets;  // without data in a padded batch

  TORCH_EXT_HOST_DEVICE bool is_packed() const { return query_offsets.data != nullptr; }

  TORCH_EXT_HOST_DEVICE Index items() const { return count + (is_packed() ? kTrailingItems : 0); }

  TORCH_EXT_HOST_DEVICE Item<Index> padded(Index index) const {
    return {index, {0, query_rows}, {0, key_rows}, window};
  }

  // This reads the offsets, which must have been checked.
  TORCH_EXT_HOST_DEVICE Item<Index> operator[](Index index) const {
    if (!is_packed()) return padded(index);
    const auto sequence = [&](const Offsets& offsets, Index rows, Index trailing_item) {
      const auto offset = static_cast<Index>(offsets[index < count ? index : count]);
      const Index end = index < count            ? static_cast<Index>(offsets[index + 1])
                        : index == trailing_item ? rows
                                                 : offset;
      return Sequence<Index>{offset, end - offset};
    };
    const Sequence<Index> queries = sequence(query_offsets, query_rows, count),
                          keys = sequence(key_offsets, key_rows, count + 1);
    return {0, queries, keys, window.shifted(keys.length - queries.length)};
  }
};

// A launch that only checks a packed batch's offsets, by a device-side assertion.
struct OffsetCheck {
  Sequences<int64_t> sequences;
};

}  // namespace torch_ext
