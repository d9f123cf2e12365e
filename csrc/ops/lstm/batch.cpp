#include "ops/lstm/batch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

namespace torch_ext {
namespace {

Tensor as_tensor(const std::vector<int64_t>& values) {
  const Tensor tensor = at::empty({std::ssize(values)}, at::kLong);
  std::ranges::copy(values, tensor.mutable_data_ptr<int64_t>());
  return tensor;
}

}  // namespace

LstmBatch::LstmBatch(Call& call, const char* lengths_name, const Tensor& lengths, int64_t steps,
                     int64_t size)
    : steps(steps), size(size), starts_(steps + 1) {
  for (int64_t step = 0; step <= steps; ++step) starts_[step] = step * size;
  if (!lengths.defined()) return;
  if (lengths.is_cpu()) {
    const Tensor dense = lengths.to(at::kLong).contiguous();
    const std::span values(dense.const_data_ptr<int64_t>(), size);
    for (int64_t i = 0; i < size; ++i) {
      call.check(values[i] >= 0 && values[i] <= steps, lengths_name, " must be between 0 and the ",
                 steps, " steps of input, but ", lengths_name, "[", i, "] = ", values[i]);
    }
    if (call.device.is_cpu()) {
      if (std::ranges::count(values, steps) < size) pack(values);
      return;
    }
  }
  lengths_ = call.dense(lengths, at::kLong);
}

void LstmBatch::pack(std::span<const int64_t> lengths) {
  std::vector<int64_t> order(size), positions;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int64_t i) { return lengths[i]; });
  for (int64_t step = 0; step < steps; ++step) {
    for (int64_t i = 0; i < size && lengths[order[i]] > step; ++i) {
      positions.push_back(step * size + order[i]);
    }
    starts_[step + 1] = std::ssize(positions);
  }
  order_ = as_tensor(order);
  positions_ = as_tensor(positions);
}

Tensor LstmBatch::at_step(const Tensor& rows, int64_t step) const {
  return rows.defined() ? rows.slice(0, starts_[step], starts_[step + 1]) : rows;
}

Tensor LstmBatch::running(const Tensor& state, int64_t step) const {
  const int64_t count = starts_[step + 1] - starts_[step];
  return count == size ? state : state.slice(0, 0, count);
}

Tensor LstmBatch::padding_at(int64_t step) const {
  return lengths_.defined() ? lengths_.le(step).unsqueeze(1) : lengths_;
}

Tensor LstmBatch::to_rows(const Tensor& padded) const {
  const Tensor rows = padded.flatten(0, 1);
  return positions_.defined() ? rows.index_select(0, positions_) : rows;
}

Tensor LstmBatch::to_rows_without_padding(const Tensor& padded) const {
  if (!lengths_.defined()) return to_rows(padded);
  const Tensor is_padding = at::arange(steps, lengths_.options()).unsqueeze(1).ge(lengths_);
  return to_rows(padded.masked_fill(is_padding.unsqueeze(2), 0));
}

Tensor LstmBatch::to_padded(const Tensor& rows) const {
  const int64_t features = rows.size(1);
  if (!positions_.defined()) return rows.view({steps, size, features});
  const Tensor padded = rows.new_zeros({steps, size, features});
  padded.flatten(0, 1).index_copy_(0, positions_, rows);
  return padded;
}

Tensor LstmBatch::sort(const Tensor& states, ScalarType type) const {
  const Tensor sorted = order_.defined() ? states.index_select(1, order_) : states;
  return sorted.to(type, false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

Tensor LstmBatch::unsort(const Tensor& states, ScalarType type) const {
  if (!order_.defined()) return states.to(type);
  return states.new_empty(states.sizes(), type).index_copy_(1, order_, states.to(type));
}

}  // namespace torch_ext
