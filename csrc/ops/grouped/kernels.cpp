#include "ops/grouped/kernels.h"

#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/arange.h>

#include <algorithm>

#include "ops/common/tensor_cores.h"
#include "params/grouped.h"

namespace torch_ext {
namespace {

// The 16-bit elements in the 16 bytes that kernels move at a time.
constexpr int64_t kChunk = 8;

bool has_whole_chunks(const Tensor& tensor) {
  return has_aligned_rows(tensor) && tensor.size(-1) * tensor.element_size() % 16 == 0;
}

// The operand itself if the kernels can read it, or else a copy whose rows are padded with zeros.
Tensor readable(const Tensor& operand) {
  if (operand.numel() == 0 || has_whole_chunks(operand)) return operand;
  at::DimVector sizes(operand.sizes());
  const int64_t width = std::exchange(sizes.back(), ceil_div(sizes.back(), kChunk) * kChunk);
  const Tensor padded = operand.new_empty(sizes);
  if (sizes.back() > width) padded.slice(-1, width).zero_();
  return padded.slice(-1, 0, width).copy_(operand);
}

bool is_column_major(const Tensor& matrices) {
  return matrices.size(1) > 1 && matrices.stride(1) < matrices.stride(2);
}

template <class Void>
GroupedMatrices<Void> matrices_of(const Tensor& tensor, Void* data) {
  // A single row's stride can be anything, but TMA needs a valid one.
  return {data, tensor.dim() == 3 ? tensor.stride(0) : 0,
          tensor.size(-2) > 1 ? tensor.stride(-2) : kChunk, tensor.stride(-1)};
}

// Launches the kernel that checks the ends and lists the strips of `work`. Returns the scratch
// memory that holds the list.
Tensor plan(Call& call, const Groups& groups, GroupedWork& work) {
  const int64_t bytes = sizeof(GroupedCounters) + work.max_strips() * sizeof(Strip);
  Tensor scratch = call.empty({bytes}, at::kByte);
  work.counters = static_cast<GroupedCounters*>(scratch.mutable_data_ptr());
  work.strips = reinterpret_cast<Strip*>(work.counters + 1);

  const ScalarType type = groups.ends.scalar_type();
  const bool is_read_in_place = groups.ends.device() == call.device && !groups.ends.is_neg() &&
                                (type == at::kInt || type == at::kLong);
  const Tensor ends = is_read_in_place ? groups.ends : call.dense(groups.ends, at::kLong);
  launch_on_gpu(call, GroupedPlan{.work = work,
                                  .ends = ends.const_data_ptr(),
                                  .ends_stride = ends.stride(0),
                                  .ends_are_int64 = ends.scalar_type() == at::kLong,
                                  .allow_trailing = groups.allow_trailing});
  return scratch;
}

// Tensors as GroupedForm says, and operands that are readable.
struct Product {
  GroupedForm form;
  Tensor left, right, bias, result;
  bool adds = false;
};

void run(Call& call, const Groups& groups, const Product& product) {
  const auto& [form, left, right, bias, result, adds] = product;
  GroupedWork work{
      .form = form,
      .adds = adds,
      .groups = static_cast<int32_t>(groups.ends.numel()),
      .rows = static_cast<int32_t>(result.size(-2)),
      .cols = static_cast<int32_t>(result.size(-1)),
      .depth = static_cast<int32_t>(left.size(form == GroupedForm::Reduce ? 0 : 1)),
  };
  const MatrixUnit unit = matrix_unit(call);
  call.log(name_of(unit));
  const Tensor scratch = plan(call, groups, work);
  if (result.numel() == 0) return;

  const GroupedProduct params{
      .work = work,
      .dtype = kernel_type(call.type),
      .left = matrices_of(left, left.const_data_ptr()),
      .right = matrices_of(right, right.const_data_ptr()),
      .bias = bias.defined() ? bias.const_data_ptr() : nullptr,
      .result = matrices_of(result, result.mutable_data_ptr()),
      .result_is_fp32 = result.scalar_type() == at::kFloat,
      .result_is_aligned = has_whole_chunks(result),
      .multiprocessors = device::multiprocessor_count(call.device),
  };
  if (unit == MatrixUnit::Wgmma) {
    launch_on_gpu(call, GroupedProductOn<MatrixUnit::Wgmma>{params});
  } else {
    launch_on_gpu(call, GroupedProductOn<MatrixUnit::MmaSync>{params});
  }
}

}  // namespace

const char* grouped_unsupported_reason(const Call& call, const Groups& groups, int64_t in_features,
                                       int64_t out_features) {
  if (const char* reason = tensor_core_unsupported_reason(call)) return reason;
  const int64_t largest = std::max({groups.ends.numel(), groups.rows, in_features, out_features});
  return largest > GroupedWork::kMaxSize ? "the kernels take sizes up to 2^30" : nullptr;
}

void multiply_on_tensor_cores(Call& call, const Groups& groups, const Tensor& x,
                              const Tensor& weight, const Tensor& bias, const Tensor& y) {
  const bool is_transposed = is_column_major(weight);
  run(call, groups,
      {.form = is_transposed ? GroupedForm::MultiplyTransposed : GroupedForm::Multiply,
       .left = readable(x),
       .right = readable(is_transposed ? weight.mT() : weight),
       .bias = call.dense(bias, call.type),
       .result = y});
}

Tensor multiply_with_grouped_mm(Call& call, const Groups& groups, const Tensor& x,
                                const Tensor& weight) {
  // grouped_mm checks no end, so our plan runs first: a bad one stops the stream there.
  GroupedWork work{.form = GroupedForm::Multiply,
                   .groups = static_cast<int32_t>(groups.ends.numel()),
                   .rows = static_cast<int32_t>(groups.rows),
                   .cols = static_cast<int32_t>(weight.size(2)),
                   .depth = static_cast<int32_t>(weight.size(1))};
  plan(call, groups, work);

  // Unlike our kernels, it refuses rows that overlap, whatever their number.
  const auto operand = [](const Tensor& tensor) {
    const bool is_apart = tensor.stride(-2) >= tensor.size(-1) && tensor.stride(-2) % kChunk == 0;
    return is_apart ? readable(tensor) : tensor.clone(at::MemoryFormat::Contiguous);
  };
  const Tensor ends = call.dense(groups.ends, at::kInt);
  Tensor y = at::_grouped_mm(
      operand(x), is_column_major(weight) ? operand(weight.mT()).mT() : operand(weight), ends);
  // It leaves the rows past the last group unwritten.
  if (groups.allow_trailing) {
    y.masked_fill_(at::arange(groups.rows, ends.options()).ge(ends[-1]).unsqueeze(1), 0);
  }
  return y;
}

void reduce_on_tensor_cores(Call& call, const Groups& groups, const Tensor& x, const Tensor& dy,
                            const Tensor& grad, bool accumulates) {
  // The transposed product, so that neighbouring lanes still write neighbouring elements.
  const bool swaps = is_column_major(grad);
  // A negated view holds the opposite of its values, and so takes the opposite of the product.
  const Tensor signed_x = grad.is_neg() ? x.neg() : x;
  run(call, groups,
      {.form = GroupedForm::Reduce,
       .left = readable(swaps ? dy : signed_x),
       .right = readable(swaps ? signed_x : dy),
       .result = swaps ? grad.mT() : grad,
       .adds = accumulates});
}

// A weight gradient whose x is one column of ones. Reading dy takes longer than those products.
void sum_on_tensor_cores(Call& call, const Groups& groups, const Tensor& dy, const Tensor& sums) {
  run(call, groups,
      {.form = GroupedForm::Reduce,
       .left = dy.new_ones({groups.rows, kChunk}),
       .right = readable(dy),
       .result = sums.unsqueeze(1)});
}

}  // namespace torch_ext
