// Attention on the fused tensor-core kernels: what they take, and their operands and scratch.
#include <ATen/Context.h>

#include <algorithm>
#include <limits>

#include "ops/attention/core.h"
#include "ops/common/tensor_cores.h"
#include "params/attention.h"

namespace torch_ext {
namespace {

constexpr int kPatch = MaskSurvey::kPatch;

// Each share costs an fp32 copy of grad_query.
constexpr int64_t kMaxShares = 16;

Heads describe(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.stride(0), tensor.stride(1),
          tensor.stride(2), static_cast<int>(tensor.size(3))};
}

// With one element in each dimension that repeats.
Tensor without_repeats(Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

// One pass. It owns the masks and the scratch that its problem points to.
class Pass {
 public:
  Pass(Call& call, const Attention& attention) : call_(call) {
    const Softmax& softmax = attention.softmax;
    const auto size = [](const Tensor& tensor, int dim) {
      return static_cast<int>(tensor.size(dim));
    };
    problem = {.dtype = kernel_type(call.type),
               .unit = matrix_unit(call),
               .multiprocessors = device::multiprocessor_count(call.device),
               .batch = size(attention.query, 0),
               .heads = size(attention.query, 1),
               .key_heads = size(attention.key, 1),
               .queries = size(attention.query, 2),
               .keys = size(attention.key, 2),
               .query = read(attention.query),
               .key = read(attention.key),
               .value = read(attention.value),
               .stats = const_cast<float*>(attention.stats.const_data_ptr<float>()),
               .scale = static_cast<float>(softmax.scale),
               .diagonal =
                   static_cast<int>(softmax.causal_diagonal.value_or(AttentionProblem::kNotCausal)),
               .dropout = softmax.dropout.describe(call)};
    for (const Mask& mask : softmax.masks) add_mask(mask);
    for (MaskSurvey* survey : {&problem.key_survey, &problem.full_survey}) {
      survey->findings = scratch<uint8_t>(survey->patches());
    }
    problem.key_bias = scratch<float>(int64_t{problem.key_survey.patches()} * kPatch);
    const bool is_masked = !softmax.masks.empty() || softmax.causal_diagonal;
    problem.items_taken = scratch<uint32_t>(is_masked && problem.unit == MatrixUnit::Wgmma ? 1 : 0);
  }

  Heads read(const Tensor& tensor) {
    return describe(has_aligned_rows(tensor) ? tensor : call_.dense(tensor, call_.type));
  }

  template <class Element>
  Element* scratch(int64_t count) {
    if (count == 0) return nullptr;
    const int64_t bytes = count * sizeof(Element);
    return static_cast<Element*>(keep(call_.empty({bytes}, at::kByte)).mutable_data_ptr());
  }

  AttentionProblem problem;

 private:
  Tensor keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }

  // Of an op's two masks, one is always a key mask.
  void add_mask(const Mask& mask) {
    Tensor values = without_repeats(mask.values).resolve_neg();
    const bool is_full = values.size(2) > 1, repeats_key = values.size(3) == 1;
    if (is_full && repeats_key)
      values = values.expand({-1, -1, -1, AttentionProblem::kMaxTileKeys});
    const bool is_readable =
        values.stride(3) == 1 && values.stride(2) < AttentionProblem::kMaxLength;
    if (is_full && !is_readable) values = values.contiguous();
    const auto stride = [&](int dim) { return values.size(dim) > 1 ? values.stride(dim) : 0; };
    (is_full ? problem.full_mask : problem.key_masks[key_masks_++]) = {
        keep(values).const_data_ptr(),
        kernel_type(values.scalar_type()),
        mask.hides,
        stride(0),
        stride(1),
        stride(2),
        repeats_key ? 0 : stride(3)};

    MaskSurvey& survey = is_full ? problem.full_survey : problem.key_survey;
    survey.batch = std::max<int>(survey.batch, values.size(0));
    survey.heads = std::max<int>(survey.heads, values.size(1));
    survey.query_patches = ceil_div(values.size(2), kPatch);
    survey.key_patches = 2 * ceil_div(problem.keys, 2 * kPatch);
  }

  Call& call_;
  c10::SmallVector<Tensor, 8> kept_;
  int key_masks_ = 0;
};

bool is_fused_size(const SymInt& size) {
  return size % 8 == 0 && size <= AttentionProblem::kMaxHeadSize;
}

// The kernels count blocks, and the patches of a mask, in 32 bits.
bool fits_32_bits(const Attention& attention) {
  const auto sizes = attention.query.sizes();
  const int64_t queries = sizes[2], keys = attention.key.size(2);
  if (std::max(queries, keys) >= AttentionProblem::kMaxLength) return false;
  const double query_patches = ceil_div(queries, kPatch), key_patches = ceil_div(keys, kPatch) + 1;
  double most = static_cast<double>(sizes[0] * sizes[1]) * std::max(query_patches, key_patches);
  for (const Mask& mask : attention.softmax.masks) {
    if (mask.values.size(2) == 1) continue;
    most += static_cast<double>(mask.values.size(0) * mask.values.size(1)) * query_patches *
            key_patches;
  }
  return most < std::numeric_limits<int>::max() / 2;
}

}  // namespace

bool has_remainder(ScalarType type, const SymInt& head_size, const SymInt& value_size) {
  return c10::elementSize(type) == 2 && is_fused_size(head_size) && is_fused_size(value_size);
}

const char* fused_size_unsupported_reason(int64_t head_size, int64_t value_size) {
  if (is_fused_size(head_size) && is_fused_size(value_size)) return nullptr;
  return "the fused kernels need head sizes that are multiples of 8, up to 128";
}

const char* fused_unsupported_reason(const Call& call, const Attention& attention,
                                     const AttentionGradients& gradients) {
  if (const char* reason = tensor_core_unsupported_reason(call)) return reason;
  if (attention.stored.dropped.defined()) return "raw stores the probabilities";
  if (attention.query.numel() == 0 || attention.value.numel() == 0) return "an operand is empty";
  if (const char* reason =
          fused_size_unsupported_reason(attention.query.size(3), attention.value.size(3))) {
    return reason;
  }
  // They scale a row's largest score, not each score, before they compare.
  if (const auto scale = static_cast<float>(attention.softmax.scale);
      !std::isnormal(scale) || scale < 0) {
    return "the fused kernels need a positive scale";
  }
  if (gradients.query.defined() && !attention.remainder.defined())
    return "forward kept no remainder of the output";
  for (const Tensor& grad : gradients.masks) {
    if (!grad.defined()) continue;
    if (grad.size(2) == 1 || grad.size(3) == 1)
      return "a mask of one query or one key needs a gradient";
    if (at::globalContext().deterministicAlgorithms())
      return "a mask needs a gradient, which the fused kernels add up in no fixed order";
  }
  if (!fits_32_bits(attention)) return "there are too many tiles for the fused kernels";
  return nullptr;
}

void attend_fused(Call& call, const Attention& attention) {
  Pass pass(call, attention);
  pass.problem.out = describe(attention.out);
  if (attention.remainder.defined())
    pass.problem.remainder = attention.remainder.mutable_data_ptr<uint8_t>();
  call.log(name_of(pass.problem.unit));
  launch_on_gpu(call, AttentionForward{pass.problem});
}

void attend_fused_backward(Call& call, const Attention& attention, const Tensor& grad_out,
                           const AttentionGradients& gradients) {
  Pass pass(call, attention);
  AttentionProblem& problem = pass.problem;
  problem.out = pass.read(attention.out);
  const Tensor remainder = call.dense(attention.remainder, at::kByte);
  problem.remainder = const_cast<uint8_t*>(remainder.const_data_ptr<uint8_t>());
  AttentionBackward params{
      .problem = problem,
      .grad_out = pass.read(grad_out),
      .grad_query = {describe(gradients.query), describe(gradients.row_sums[0])},
      .grad_key = {describe(gradients.key), describe(gradients.row_sums[1])},
      .grad_value = {describe(gradients.value), describe(gradients.row_sums[2])},
      .query_tiles = static_cast<int>(ceil_div(problem.queries, QueryTerms::kQueries))};
  for (const Tensor& grad : gradients.masks) {
    if (!grad.defined()) continue;
    params.grad_mask = describe(
        grad.zero_().expand({problem.batch, problem.heads, problem.queries, problem.keys}));
  }
  if (at::globalContext().deterministicAlgorithms()) {
    const int64_t to_fill_gpu =
        ceil_div(problem.multiprocessors, problem.batch * problem.key_heads);
    params.shares =
        std::min({to_fill_gpu, kMaxShares, ceil_div(problem.keys, AttentionProblem::kMaxTileKeys)});
  }
  const int64_t tiles = int64_t{problem.batch} * problem.heads * params.query_tiles;
  params.terms = pass.scratch<QueryTerms>(tiles);
  params.query_sums = pass.scratch<float>(std::max(params.shares, 1) * tiles *
                                          QueryTerms::kQueries * problem.tile_size());
  call.log(c10::str(name_of(problem.unit), ", backward"));
  launch_on_gpu(call, params);
}

}  // namespace torch_ext
