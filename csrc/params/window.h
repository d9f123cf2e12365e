// Which keys a query sees by position alone. Every attention and softmax kernel, on every device,
// takes that rule from here. Queries and keys are counted from the start of their sequence.
#pragma once

#include "params/rows.h"

namespace torch_ext {

// The keys, or the queries, from `first` to `last`, inclusive. It is empty if last < first.
template <class Index>
struct Interval {
  Index first, last;

  TORCH_EXT_HOST_DEVICE Index size() const { return last < first ? 0 : last - first + 1; }

  // Whether origin + offset lies outside. With a constant offset, each is one comparison.
  TORCH_EXT_HOST_DEVICE bool starts_after(Index origin, Index offset) const {
    return offset < first - origin;
  }
  TORCH_EXT_HOST_DEVICE bool ends_before(Index origin, Index offset) const {
    return offset > last - origin;
  }
};

// Query i sees the keys from i + lower to i + upper. By default that is all of them. Each function
// takes the length of a sequence, and hides what lies past its end.
template <class Index>
struct Window {
  // Beyond any length, but small enough that adding a length cannot overflow.
  static constexpr Index kUnbounded = Index{1} << (8 * sizeof(Index) - 2);

  Index lower = -kUnbounded, upper = kUnbounded;

  // The first query sees up to the first key.
  static Window causal_upper_left() { return {.upper = 0}; }

  // FlashAttention's window_size. A side of -1 is no bound, and nor is one that no sequence of up
  // to `longest` queries or keys would reach.
  static Window around(Index left, Index right, Index longest) {
    return {left < 0 || left >= longest ? -kUnbounded : -left,
            right < 0 || right >= longest ? kUnbounded : right};
  }

  TORCH_EXT_HOST_DEVICE bool has_left_edge() const { return lower != -kUnbounded; }
  TORCH_EXT_HOST_DEVICE bool has_right_edge() const { return upper != kUnbounded; }
  TORCH_EXT_HOST_DEVICE bool is_bounded() const { return has_left_edge() || has_right_edge(); }

  // The most keys that one query sees.
  Index width(Index keys) const {
    return has_left_edge() && has_right_edge() && upper - lower < keys ? upper - lower + 1 : keys;
  }

  // Moved `keys` to the right. By the number of keys less that of queries, it aligns the last query
  // with the last key.
  TORCH_EXT_HOST_DEVICE Window shifted(Index keys) const {
    return {has_left_edge() ? lower + keys : lower, has_right_edge() ? upper + keys : upper};
  }

  // The keys that one query sees.
  TORCH_EXT_HOST_DEVICE Interval<Index> keys_of(Index query, Index keys) const {
    return keys_of_any(query, query, keys);
  }

  // The keys that any, or all, of a tile's queries see.
  TORCH_EXT_HOST_DEVICE Interval<Index> keys_of_any(Index first_query, Index last_query,
                                                    Index keys) const {
    return clipped(first_query + lower, last_query + upper, keys);
  }
  TORCH_EXT_HOST_DEVICE Interval<Index> keys_of_all(Index first_query, Index last_query,
                                                    Index keys) const {
    return clipped(last_query + lower, first_query + upper, keys);
  }

  // The inverse of keys_of: the queries that see one key, whether or not they exist.
  TORCH_EXT_HOST_DEVICE Interval<Index> queries_of(Index key, Index keys) const {
    return {key < keys ? key - upper : kUnbounded, key - lower};
  }

  // The queries that see any of a tile's keys.
  TORCH_EXT_HOST_DEVICE Interval<Index> queries_of_any(Index first_key, Index last_key,
                                                       Index queries) const {
    return clipped(first_key - upper, last_key - lower, queries);
  }

  template <class Other>
  Window<Other> as() const {
    return {has_left_edge() ? static_cast<Other>(lower) : -Window<Other>::kUnbounded,
            has_right_edge() ? static_cast<Other>(upper) : Window<Other>::kUnbounded};
  }

 private:
  TORCH_EXT_HOST_DEVICE static Interval<Index> clipped(Index first, Index last, Index length) {
    return {first > 0 ? first : 0, last < length - 1 ? last : length - 1};
  }
};

}  // namespace torch_ext
