// Attention's general path. Scores exist for one block of queries at a time, in fp32, and backward
// computes them again, so memory is linear in the lengths.
#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "ops/attention/core.h"
#include "ops/common/gemm.h"
#include "ops/common/parallel.h"

namespace torch_ext {
namespace {

// The scores in a block: as many as one CPU core's cache holds, or enough to hide a GPU's launches.
constexpr int64_t kCoreBlockScores = 1 << 16, kDeviceBlockScores = 1 << 26;

// A block with fewer rows would be bound by reading K and V.
constexpr int64_t kMinBlockRows = 128;

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// The queries that one pair of GEMMs serves: whole batch items, or whole key heads of one item, or
// some queries of one head. So its rows are consecutive in the whole problem, as dropout needs.
// Batch items share a block only if their sequences are alike.
class Block {
 public:
  // The masks hide all keys but the first `unmasked_keys`.
  Block(const Attention& attention, Range items, Range heads, Range queries, int64_t unmasked_keys)
      : attention_(attention),
        items_(items),
        heads_(heads),
        queries_(queries),
        query_sequence_(attention.queries()[items.first]),
        key_sequence_(attention.keys()[items.first]) {
    const int64_t group = attention.query.size(1) / attention.key.size(1);
    key_heads_ = {heads.first / group, ceil_div(heads.count, group)};
    starts_keys_ = heads.first % group == 0 && queries.first == 0;
    ends_keys_ = heads.end() % group == 0 && queries.end() == query_sequence_.length;
    const KeyRange<int64_t> keys =
        attention.softmax.window.keys_of_any(queries.first, queries.end() - 1, unmasked_keys);
    keys_ = {keys.first, keys.size()};
  }

  // Whether this is the first, or the last, of the blocks that attend to its keys.
  bool starts_keys() const { return starts_keys_; }
  bool ends_keys() const { return ends_keys_; }

  // The block's part of a tensor that is laid out by query, by key, or as the scores.
  Tensor of_queries(const Tensor& tensor) const {
    return cut(tensor, {{query_sequence_.batch, items_.count},
                        heads_,
                        {query_sequence_.offset + queries_.first, queries_.count}});
  }
  Tensor of_all_keys(const Tensor& tensor) const {
    return cut(tensor, {{key_sequence_.batch, items_.count},
                        key_heads_,
                        {key_sequence_.offset, key_sequence_.length}});
  }
  Tensor of_scores(const Tensor& tensor) const {
    return cut(tensor, {items_, heads_, queries_, keys_});
  }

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

  Softmax softmax() const {
    Softmax softmax = attention_.softmax;
    for (Mask& mask : softmax.modifiers.masks) mask.values = of_scores(mask.values);
    softmax.window = softmax.window.from_query(queries_.first);
    softmax.dropout.stored = of_scores(softmax.dropout.stored);
    softmax.first_row = attention_.queries().dense_row(items_.first, heads_.first,
                                                       attention_.query.size(1), queries_.first);
    return softmax;
  }

 private:
  // A dimension of one element broadcasts, and stays as it is.
  static Tensor cut(const Tensor& tensor, std::initializer_list<Range> ranges) {
    if (!tensor.defined()) return tensor;
    at::DimVector sizes(tensor.sizes());
    int64_t offset = tensor.storage_offset(), dim = 0;
    for (const Range range : ranges) {
      if (sizes[dim] > 1) offset += range.first * tensor.stride(dim);
      sizes[dim] = std::min(sizes[dim], range.count);
      ++dim;
    }
    return tensor.as_strided(sizes, tensor.strides(), offset);
  }

  const Attention& attention_;
  Range items_, heads_, queries_, key_heads_;
  Range keys_;  // those that some query may see
  Sequence<int64_t> query_sequence_, key_sequence_;
  bool starts_keys_, ends_keys_;
};

// For each batch item, the number of keys up to the last that its masks leave visible. On a GPU,
// where looking would cost a host read, it is the length of the sequence.
std::vector<int64_t> count_keys(const Call& call, const Attention& attention) {
  const int64_t keys = attention.keys().max_length();
  std::vector<int64_t> counts(attention.query.size(0));
  for (int64_t item = 0; item < std::ssize(counts); ++item)
    counts[item] = attention.keys()[item].length;
  if (!call.device.is_cpu() || attention.stored.dropped.defined() || keys < 32) return counts;
  for (const Mask& mask : attention.softmax.modifiers.masks) {
    const Tensor& values = mask.values;
    const Tensor visible = mask.is_additive() ? values.amax({1, 2}).ne(-INFINITY)
                           : mask.hides       ? values.amin({1, 2}).eq(0)
                                              : values.amax({1, 2}).ne(0);
    const Tensor by_item = visible.expand({std::ssize(counts), keys});
    const auto is_visible = by_item.accessor<bool, 2>();
    for (int64_t item = 0; item < std::ssize(counts); ++item) {
      while (counts[item] > 0 && !is_visible[item][counts[item] - 1]) --counts[item];
    }
  }
  return counts;
}

// Whether the blocks of different batch items, or heads, write to different memory.
struct Independence {
  bool of_items = true, of_heads = true;
};

// Calls body(call, state, block). A run is the blocks that share keys: they come in order, and with
// one `State`. If enough runs are independent, each CPU thread takes whole runs, with blocks that
// fit its own cache. Otherwise the threads work together on larger blocks.
template <class State, class Body>
void for_each_block(Call& call, const Attention& attention, Independence independence, Body body) {
  const auto sizes = attention.query.sizes();
  const int64_t batch = sizes[0], heads = sizes[1], queries = attention.queries().max_length();
  if (batch * heads * queries == 0) return;
  const int64_t group = heads / attention.key.size(1), threads = count_threads(call);
  const bool deals_runs =
      (independence.of_items ? batch : 1) * (independence.of_heads ? heads / group : 1) >=
      2 * threads;
  const int64_t cores = deals_runs ? 1 : threads;
  const int64_t budget = call.device.is_cpu() ? kCoreBlockScores * cores : kDeviceBlockScores;
  const int64_t rows =
      std::max(kMinBlockRows, budget / std::max<int64_t>(1, attention.keys().max_length()));

  // Putting several batch items in a block costs copies. On the CPU that pays only for tiny items.
  const int64_t items_that_fit = rows / (heads * queries);
  const int64_t batch_step = items_that_fit < (call.device.is_cpu() ? 8 : 1) ? 1 : items_that_fit;
  const int64_t head_step = std::max<int64_t>(1, rows / (group * queries) * group);
  const int64_t run_heads = std::max(head_step, group);
  const std::vector<int64_t> key_counts = count_keys(call, attention);
  const auto range = [](int64_t first, int64_t step, int64_t end) {
    return Range{first, std::min(step, end - first)};
  };

  const auto run = [&](Call& own_call, Range items, Range run_range) {
    const int64_t keys =
        *std::max_element(key_counts.begin() + items.first, key_counts.begin() + items.end());
    const int64_t length = attention.queries()[items.first].length;
    State state;
    for (int64_t h = run_range.first; h < run_range.end(); h += head_step) {
      for (int64_t q = 0; q < length; q += rows) {
        const Call::Scope copies(own_call);
        body(own_call, state,
             Block(attention, items, range(h, head_step, heads), range(q, rows, length), keys));
      }
    }
  };

  // Runs that are not independent belong to one task, which keeps the order of their sums.
  const int64_t task_items = deals_runs && independence.of_items ? batch_step : batch;
  const int64_t task_heads = deals_runs && independence.of_heads ? run_heads : heads;
  const int64_t across = ceil_div(heads, task_heads);
  in_parallel(call, ceil_div(batch, task_items) * across, [&](Call& own_call, int64_t task) {
    const Range items = range(task / across * task_items, task_items, batch);
    const Range own_heads = range(task % across * task_heads, task_heads, heads);
    for (int64_t b = items.first; b < items.end(); b += batch_step) {
      for (int64_t h = own_heads.first; h < own_heads.end(); h += run_heads) {
        run(own_call, range(b, batch_step, batch), range(h, run_heads, heads));
      }
    }
  });
}

// P is rounded to the call's type only where it is stored, or the GEMMs need that.
ScalarType probability_type(const Call& call, const Attention& attention) {
  return attention.stored.dropped.defined() ? call.type : gemm_operand_type(call.device, call.type);
}

// A block's keys and values as GEMM operands, converted once for all the blocks that share them.
struct KeysAndValues {
  Tensor key, value;

  void advance(const Call& call, const Attention& attention, const Block& block) {
    if (!block.starts_keys()) return;
    const ScalarType type = gemm_operand_type(call.device, call.type);
    key = block.matrices(block.of_all_keys(attention.key).to(type));
    value = block.matrices(block.of_all_keys(attention.value).to(type));
  }
};

}  // namespace

void attend_in_blocks(Call& call, const Attention& attention) {
  const Attention::Stored& stored = attention.stored;
  const ScalarType type = probability_type(call, attention);
  const auto run = [&](Call& call, KeysAndValues& operands, const Block& block) {
    operands.advance(call, attention, block);
    const Tensor query = block.matrices(block.of_queries(attention.query));
    const Tensor scores =
        block.as_queries(gemm(call.opmath, query, block.visible(operands.key).mT()));
    if (stored.scores.defined())
      block.of_scores(stored.scores).copy_(scores.mul(attention.softmax.modifiers.scale));

    const Tensor dropped = stored.dropped.defined() ? block.of_scores(stored.dropped)
                                                    : call.empty(scores.sym_sizes(), type);
    run_softmax_forward(call, block.softmax(), scores,
                        {dropped, block.of_queries(attention.stats),
                         block.of_scores(stored.probabilities), block.of_scores(stored.keep)});
    block.of_queries(attention.out)
        .copy_(
            block.as_queries(gemm(type, block.matrices(dropped), block.visible(operands.value))));
  };
  for_each_block<KeysAndValues>(call, attention, {}, run);
}

void attend_in_blocks_backward(Call& call, const Attention& attention, const Tensor& grad_out,
                               const AttentionGradients& gradients) {
  const Attention::Stored& stored = attention.stored;
  const ScalarType type = probability_type(call, attention);
  bool wants_mask_grads = false;
  Independence independence;
  for (const Tensor& grad : gradients.masks) {
    if (!grad.defined()) continue;
    grad.zero_();
    wants_mask_grads = true;
    // Where a mask broadcasts, every block adds to the same gradient.
    independence.of_items &= grad.size(0) > 1;
    independence.of_heads &= grad.size(1) > 1;
  }
  if (attention.query.size(1) * attention.queries().rows() == 0) {
    gradients.key.zero_();
    gradients.value.zero_();
  }

  using State = std::pair<KeysAndValues, KeysAndValues>;
  const auto run = [&](Call& call, State& state, const Block& block) {
    auto& [operands, sums] = state;
    operands.advance(call, attention, block);
    const Tensor key = block.visible(operands.key), value = block.visible(operands.value);
    const Tensor query = block.matrices(block.of_queries(attention.query).to(key.scalar_type()));
    const Tensor grad = block.matrices(block.of_queries(grad_out).to(key.scalar_type()));

    // Through the softmax. These scores may be rounded otherwise than forward's were: by a fused
    // kernel, in other blocks or by other threads. Beside forward's row maximum, a large score's
    // last bit would become a huge factor, so each row is normalised anew.
    const Tensor grad_dropped = block.as_queries(gemm(call.opmath, grad, value.mT()));
    const Sizes sizes = grad_dropped.sym_sizes();
    SoftmaxGradients grads{call.empty(sizes, type)};
    if (wants_mask_grads) grads.logits = call.empty(sizes, call.opmath);
    Tensor scores;
    if (!stored.probabilities.defined()) {
      scores = block.as_queries(gemm(call.opmath, query, key.mT()));
      grads.out = call.empty(sizes, type);
    }
    run_softmax_backward(call, block.softmax(), scores,
                         {.probabilities = block.of_scores(stored.probabilities)}, grad_dropped,
                         grads);
    for (const Tensor& total : gradients.masks) {
      if (!total.defined()) continue;
      const Tensor part = block.of_scores(total);
      part.add_(at::sum_to(grads.logits, part.sizes()));
    }

    // dQ is written at once. dK and dV are accumulated, and written after the run's last block.
    const Tensor grad_scores = block.matrices(grads.scores);
    block.of_queries(gradients.query).copy_(block.as_queries(gemm(type, grad_scores, key)));
    const auto add = [&](const Tensor& target, Tensor& sum, const Tensor& a, const Tensor& b) {
      const Tensor part = block.of_all_keys(target);
      if (block.starts_keys() && a.size(1) == part.size(2)) {
        sum = gemm(call.opmath, a, b);
      } else {
        if (block.starts_keys())
          sum = a.new_zeros({a.size(0), part.size(2), b.size(2)}, call.opmath);
        const Tensor seen = block.visible(sum);
        gemm_into(seen, a, b, seen);
      }
      if (block.ends_keys()) part.copy_(sum.view(part.sizes()));
    };
    const Tensor dropped = scores.defined() ? grads.out : block.of_scores(stored.dropped);
    add(gradients.key, sums.key, grad_scores.mT(), query);
    add(gradients.value, sums.value, block.matrices(dropped).mT(), grad);
  };
  for_each_block<State>(call, attention, independence, run);
}

}  // namespace torch_ext
