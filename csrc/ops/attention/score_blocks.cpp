#include "ops/attention/score_blocks.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "ops/common/parallel.h"

namespace torch_ext {
namespace {

// The scores in a block: as many as one CPU core's cache holds, or enough to hide a GPU's launches.
constexpr int64_t kCoreBlockScores = 1 << 16, kDeviceBlockScores = 1 << 26;

// A block with fewer rows would be bound by reading K and V.
constexpr int64_t kMinBlockRows = 128;

// At a window's edge, each query of a head adds a key to the block. So a block takes few queries,
// of many heads: a quarter of the window's width, but at least this many.
constexpr int64_t kMinCoreWindowQueries = 64, kMinDeviceWindowQueries = 256;

// A dimension of one element broadcasts, and stays as it is.
Tensor cut(const Tensor& tensor, std::initializer_list<Range> ranges) {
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

Range range(int64_t first, int64_t step, int64_t end) {
  return {first, std::min(step, end - first)};
}

// For each item of a padded batch, the number of keys up to the last that its masks leave visible.
// On a GPU, where looking would cost a host read, it is all the keys.
std::vector<int64_t> count_keys(const Call& call, const Attention& attention) {
  const int64_t keys = attention.key.size(2);
  std::vector<int64_t> counts(attention.query.size(0), keys);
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

// The most that a block, and a run, takes of items like one that has queries.
struct BlockShape {
  int64_t items, heads, queries;
  int64_t run_heads;

  BlockShape(const Call& call, const Attention& attention, const Item<int64_t>& item,
             int64_t cores) {
    const bool is_cpu = call.device.is_cpu();
    const int64_t all_heads = attention.query.size(1), group = all_heads / attention.key.size(1);
    const int64_t width = item.window.width(item.keys.length);
    queries = item.queries.length;
    if (item.window.is_bounded()) {
      const int64_t least = is_cpu ? kMinCoreWindowQueries : kMinDeviceWindowQueries;
      queries = std::min(queries, least * std::max<int64_t>(1, width / 4 / least));
    }
    const int64_t keys = std::max<int64_t>(1, std::min(item.keys.length, width + queries));
    const int64_t budget = is_cpu ? kCoreBlockScores * cores : kDeviceBlockScores;
    const int64_t rows = std::max(kMinBlockRows, budget / keys);
    queries = std::min(queries, rows);
    heads = std::max<int64_t>(1, rows / (group * queries) * group);
    run_heads = std::max(heads, group);
    // Putting several batch items in a block costs copies. On the CPU that pays only for tiny
    // items.
    const int64_t items_that_fit = rows / (all_heads * queries);
    items = items_that_fit < (is_cpu ? 8 : 1) ? 1 : items_that_fit;
  }
};

struct Run {
  Item<int64_t> first_item;
  int64_t items, unmasked_keys;
  Range heads;
  BlockShape shape;

  std::vector<ScoreBlock> blocks(const Attention& attention) const {
    std::vector<ScoreBlock> blocks;
    const int64_t length = first_item.queries.length;
    for (int64_t h = heads.first; h < heads.end(); h += shape.heads) {
      for (int64_t q = 0; q < length; q += shape.queries) {
        blocks.emplace_back(attention, first_item, items, range(h, shape.heads, heads.end()),
                            range(q, shape.queries, length), unmasked_keys);
      }
    }
    return blocks;
  }
};

void for_each_padded_run(Call& call, const Attention& attention, Independence independence,
                         RunBody body) {
  const Sequences<int64_t> sequences = attention.sequences();
  const int64_t batch = sequences.count, heads = attention.query.size(1);
  const int64_t threads = count_threads(call);
  const bool deals_runs =
      (independence.of_items ? batch : 1) * (independence.of_heads ? attention.key.size(1) : 1) >=
      2 * threads;
  const BlockShape shape(call, attention, sequences[0], deals_runs ? 1 : threads);
  const std::vector<int64_t> key_counts = count_keys(call, attention);

  // Runs that are not independent belong to one task, which keeps the order of their sums.
  const int64_t task_items = deals_runs && independence.of_items ? shape.items : batch;
  const int64_t task_heads = deals_runs && independence.of_heads ? shape.run_heads : heads;
  const int64_t across = ceil_div(heads, task_heads);
  in_parallel(call, ceil_div(batch, task_items) * across, [&](Call& own_call, int64_t task) {
    const Range own_items = range(task / across * task_items, task_items, batch);
    const Range own_heads = range(task % across * task_heads, task_heads, heads);
    for (int64_t b = own_items.first; b < own_items.end(); b += shape.items) {
      const Range items = range(b, shape.items, batch);
      const int64_t keys = std::ranges::max(std::span(key_counts).subspan(b, items.count));
      for (int64_t h = own_heads.first; h < own_heads.end(); h += shape.run_heads) {
        const Run run{sequences[b], items.count, keys, range(h, shape.run_heads, heads), shape};
        body(own_call, run.blocks(attention));
      }
    }
  });
}

// The scores in one head's window. Each query counts as one more, for the work that it needs
// anyway.
double count_scores(const Item<int64_t>& item) {
  return static_cast<double>(item.queries.length) * (item.window.width(item.keys.length) + 1);
}

// Each item has blocks of its own shape. The threads share an item whose key heads are too much for
// one of them, and then take the other items' runs, the largest first.
void for_each_packed_run(Call& call, const Attention& attention, RunBody body) {
  const Sequences<int64_t> sequences = attention.sequences();
  const int64_t heads = attention.query.size(1), threads = count_threads(call);
  double total = 0;
  for (int64_t index = 0; index < sequences.items(); ++index)
    total += count_scores(sequences[index]) * attention.key.size(1);

  std::vector<Run> dealt;
  for (int64_t index = 0; index < sequences.items(); ++index) {
    const Item<int64_t> item = sequences[index];
    if (item.queries.length == 0) continue;
    const bool is_shared = count_scores(item) * 2 * threads > total;
    const BlockShape shape(call, attention, item, is_shared ? threads : 1);
    for (int64_t h = 0; h < heads; h += shape.run_heads) {
      const Run run{item, 1, item.keys.length, range(h, shape.run_heads, heads), shape};
      is_shared ? body(call, run.blocks(attention)) : dealt.push_back(run);
    }
  }
  std::ranges::stable_sort(dealt, std::greater{}, [](const Run& run) {
    return count_scores(run.first_item) * run.heads.count;
  });
  in_parallel(call, std::ssize(dealt),
              [&](Call& own_call, int64_t task) { body(own_call, dealt[task].blocks(attention)); });
}

}  // namespace

ScoreBlock::ScoreBlock(const Attention& attention, const Item<int64_t>& first_item, int64_t items,
                       Range heads, Range queries, int64_t unmasked_keys)
    : attention_(attention),
      item_(first_item),
      items_{first_item.batch, items},
      heads_(heads),
      queries_(queries) {
  const int64_t group = attention.group_size();
  key_heads_ = {heads.first / group, ceil_div(heads.count, group)};
  starts_keys_ = heads.first % group == 0 && queries.first == 0;
  ends_keys_ = heads.end() % group == 0 && queries.end() == item_.queries.length;
  Interval<int64_t> keys =
      item_.window.keys_of_any(queries.first, queries.end() - 1, unmasked_keys);
  if (keys.size() == 0) keys = {0, -1};
  keys.first -= keys.first % Dropout::kColsPerDraw;
  keys_ = {keys.first, keys.size()};
}

Tensor ScoreBlock::of_queries(const Tensor& tensor) const {
  return cut(tensor, {items_, heads_, {item_.queries.offset + queries_.first, queries_.count}});
}

Tensor ScoreBlock::of_all_keys(const Tensor& tensor) const {
  return cut(tensor, {items_, key_heads_, {item_.keys.offset, item_.keys.length}});
}

Tensor ScoreBlock::of_scores(const Tensor& tensor) const {
  return cut(tensor, {items_, heads_, queries_, keys_});
}

Softmax ScoreBlock::softmax() const {
  Softmax softmax = attention_.softmax;
  for (Mask& mask : softmax.modifiers.masks) mask.values = of_scores(mask.values);
  softmax.window = item_.window.shifted(queries_.first - keys_.first);
  softmax.dropout.stored = of_scores(softmax.dropout.stored);
  softmax.first_key = keys_.first;
  softmax.listed_positions = of_queries(softmax.listed_positions);
  if (softmax.listed_positions.defined()) return softmax;
  softmax.first_row = item_.dropout_row(attention_.query.size(2), attention_.query.size(1),
                                        heads_.first, queries_.first);
  softmax.skipped_queries = item_.queries.length - queries_.count;
  return softmax;
}

void for_each_run(Call& call, const Attention& attention, Independence independence, RunBody body) {
  const auto sizes = attention.query.sizes();
  if (sizes[0] * sizes[1] * sizes[2] == 0) return;
  attention.packing ? for_each_packed_run(call, attention, body)
                    : for_each_padded_run(call, attention, independence, body);
}

}  // namespace torch_ext
