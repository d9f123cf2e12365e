// How attention's general path cuts the scores into blocks, and deals those among CPU threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "ops/attention/core.h"

namespace torch_ext {

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// The queries that one pair of GEMMs serves, and the keys that they may see. It has all the heads
// of some items of a padded batch, or some key heads of one item, or one head. Of each head it has
// the same queries, which are all of them unless there is a window or only that one head.
class ScoreBlock {
 public:
  // The block has `items` that are like `first_item`. The masks hide all keys but the first
  // `unmasked_keys`.
  ScoreBlock(const Attention& attention, const Item<int64_t>& first_item, int64_t items,
             Range heads, Range queries, int64_t unmasked_keys);

  // Whether this is the first, or the last, of the blocks that attend to its key heads.
  bool starts_keys() const { return starts_keys_; }
  bool ends_keys() const { return ends_keys_; }

  // The block's part of a tensor that is laid out by query, by key, or as the scores.
  Tensor of_queries(const Tensor& tensor) const;
  Tensor of_all_keys(const Tensor& tensor) const;
  Tensor of_scores(const Tensor& tensor) const;

  // From a result of of_all_keys, the keys that some query of the block may see.
  Tensor visible(const Tensor& by_key) const { return by_key.narrow(-2, keys_.first, keys_.count); }

  // One matrix for each key head, with the queries of its group one below the other.
  Tensor matrices(const Tensor& part) const {
    return part.reshape({items_.count * key_heads_.count,
                         part.size(1) / key_heads_.count * part.size(2), part.size(3)});
  }
  Tensor as_queries(const Tensor& matrices) const {
    return matrices.view({items_.count, heads_.count, queries_.count, matrices.size(2)});
  }

  Softmax softmax() const;

 private:
  const Attention& attention_;
  Item<int64_t> item_;
  Range items_, heads_, queries_, key_heads_;
  Range keys_;  // those that some query may see
  bool starts_keys_, ends_keys_;
};

// Whether the blocks of different batch items, or heads, write to different memory.
struct Independence {
  bool of_items = true, of_heads = true;
};

// Calls body(call, run) for each run: the blocks that share key heads, in order. If enough runs are
// independent, each CPU thread takes whole runs, with blocks that fit its own cache. Otherwise the
// threads work together on larger blocks.
using RunBody = c10::function_ref<void(Call&, std::span<const ScoreBlock>)>;
void for_each_run(Call& call, const Attention& attention, Independence independence, RunBody body);

}  // namespace torch_ext
