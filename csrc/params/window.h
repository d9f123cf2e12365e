// Which keys a query sees by position alone. Every attention and softmax kernel, on every device,
// takes that rule from here. Queries and keys are counted from the start of their sequence.
#pragma once

#include "params/rows.h"

namespace torch_ext {

// The keys from `first` to `last`, inclusive. It is empty if last < first.
template <class Index>
struct KeyRange {
  static constexpr Index first = 0;  // no window has a left edge
  Index last;

  TORCH_EXT_HOST_DEVICE Index size() const { return last < first ? 0 : last - first + 1; }

  // Whether the range has any, or all, of the `count` keys from `key` on.
  TORCH_EXT_HOST_DEVICE bool has_any(Index key, Index /*count*/) const { return key <= last; }
  TORCH_EXT_HOST_DEVICE bool has_all(Index key, Index count) const {
    return key + count - 1 <= last;
  }

  // Whether it has key origin + offset. With a constant offset, that is one comparison.
  TORCH_EXT_HOST_DEVICE bool has(Index origin, Index offset) const {
    return offset <= last - origin;
  }
};

// The queries from `first` on.
template <class Index>
struct QueryRange {
  Index first;

  TORCH_EXT_HOST_DEVICE bool has(Index origin, Index offset) const {
    return offset >= first - origin;
  }
};

// Query i sees the keys up to i + diagonal. By default that is all of them. Each function takes the
// length of the key sequence, and hides what lies past its end.
template <class Index>
struct Window {
  // Beyond any length, but small enough that adding a length cannot overflow.
  static constexpr Index kUnbounded = Index{1} << (8 * sizeof(Index) - 2);

  Index diagonal = kUnbounded;

  // The first query sees up to the first key, or the last query up to the last key.
  static Window causal_upper_left() { return {0}; }
  static Window causal_lower_right(Index queries, Index keys) { return {keys - queries}; }

  TORCH_EXT_HOST_DEVICE bool is_bounded() const { return diagonal != kUnbounded; }

  // The keys that one query sees.
  TORCH_EXT_HOST_DEVICE KeyRange<Index> keys_of(Index query, Index keys) const {
    return {query + diagonal < keys - 1 ? query + diagonal : keys - 1};
  }

  // The keys that any, or all, of a tile's queries see.
  TORCH_EXT_HOST_DEVICE KeyRange<Index> keys_of_any(Index /*first_query*/, Index last_query,
                                                    Index keys) const {
    return keys_of(last_query, keys);
  }
  TORCH_EXT_HOST_DEVICE KeyRange<Index> keys_of_all(Index first_query, Index /*last_query*/,
                                                    Index keys) const {
    return keys_of(first_query, keys);
  }

  // The inverse of keys_of: the queries that see one key.
  TORCH_EXT_HOST_DEVICE QueryRange<Index> queries_of(Index key, Index keys) const {
    return {key < keys ? key - diagonal : kUnbounded};
  }

  // The same window for a slice of the queries, which counts from `first_query`.
  Window from_query(Index first_query) const {
    return is_bounded() ? Window{diagonal + first_query} : *this;
  }

  template <class Other>
  Window<Other> as() const {
    return is_bounded() ? Window<Other>{static_cast<Other>(diagonal)} : Window<Other>{};
  }
};

}  // namespace torch_ext
