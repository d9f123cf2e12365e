#include "ops/softmax/softmax_dropout.h"

#include <ATen/ExpandUtils.h>

#include "ops/common/registry.h"

namespace torch_ext {
namespace {

Logits describe_logits(Call& call, const Softmax& softmax, const Tensor& scores,
                       const Tensor& probabilities) {
  Logits logits{.scores = call.read(scores),
                .modifiers = softmax.modifiers.without_masks<decltype(Logits::modifiers)>(),
                .positions = {.window = softmax.window,
                              .skipped_queries = softmax.skipped_queries,
                              .first_key = softmax.first_key}};
  for (const Mask& mask : softmax.modifiers.masks) {
    const ScalarType type = mask.values.scalar_type();
    const bool is_readable =
        !mask.is_additive() || type == probabilities.scalar_type() || type == call.opmath;
    const Tensor values = is_readable ? mask.values : call.dense(mask.values, call.opmath);
    logits.modifiers.masks[logits.mask_count++] = {call.read(values.expand(probabilities.sizes())),
                                                   mask.hides};
  }
  if (softmax.window.is_bounded()) logits.positions.queries = probabilities.size(-2);
  if (softmax.listed_positions.defined()) {
    logits.positions.listed = static_cast<const RowPosition*>(
        call.dense(softmax.listed_positions, at::kLong).const_data_ptr());
  }
  return logits;
}

Dropout describe_dropout(Call& call, const Softmax& softmax) {
  Dropout dropout = softmax.dropout.describe(call);
  dropout.first_row = softmax.first_row;
  return dropout;
}

Softmax check_arguments(const Call& call, const Tensor& scores, const OptionalTensor& mask,
                        const OptionalTensor& seed, double p, double scale, bool is_causal) {
  call.check(scores.dim() >= 1 + is_causal, "scores must have at least ",
             is_causal ? "2 dimensions with is_causal" : "1 dimension", ", but has shape ",
             scores.sym_sizes());
  Softmax softmax{.modifiers = {.scale = scale},
                  .dropout = check_dropout(call, "p", p, or_undefined(seed))};
  if (is_causal) softmax.window = Window<int64_t>::causal_upper_left();
  if (mask) {
    check_mask_type(call, "mask", *mask);
    check_mask_sizes(call, "mask", *mask, scores.sym_sizes());
    softmax.modifiers.masks.push_back({*mask});
  }
  return softmax;
}

at::SymDimVector stats_sizes(const Tensor& scores) {
  at::SymDimVector sizes(scores.sym_sizes());
  sizes.back() = 2;
  return sizes;
}

std::tuple<Tensor, Tensor> softmax_dropout_forward(const Tensor& scores, const OptionalTensor& mask,
                                                   const OptionalTensor& seed, double p,
                                                   double scale, bool is_causal) {
  Call call("softmax_dropout", "scores", scores);
  const Softmax softmax = check_arguments(call, scores, mask, seed, p, scale, is_causal);
  const SoftmaxResults results{call.empty(scores.sym_sizes()),
                               call.empty(stats_sizes(scores), call.opmath)};
  if (!call.is_meta()) {
    call.log("row kernel");
    run_softmax_forward(call, softmax, scores, results);
  }
  return {results.out, results.stats};
}

// The gradient of the scores, and then the mask's if it is wanted.
std::vector<Tensor> softmax_dropout_backward(const Tensor& grad_out, const Tensor& stats,
                                             const Tensor& scores, const OptionalTensor& mask,
                                             const OptionalTensor& seed, double p, double scale,
                                             bool is_causal, bool wants_mask_grad) {
  Call call("softmax_dropout", "scores", scores);
  const Softmax softmax = check_arguments(call, scores, mask, seed, p, scale, is_causal);
  call.check_tensor("grad_out", grad_out, scores.sym_sizes(), "that of scores");
  call.check_type("stats", stats, call.opmath);
  call.check_sizes("stats", stats, stats_sizes(scores), "two for each row");
  call.check(!wants_mask_grad || (mask && mask->is_floating_point()),
             "with wants_mask_grad, mask must be a float tensor, but is ",
             mask ? "bool or uint8" : "None");

  SoftmaxGradients gradients{call.empty(scores.sym_sizes())};
  if (wants_mask_grad) gradients.logits = call.empty(scores.sym_sizes(), call.opmath);
  if (!call.is_meta()) {
    call.log("row kernel, backward");
    run_softmax_backward(call, softmax, scores, {.stats = stats.contiguous()}, grad_out, gradients);
  }
  if (!wants_mask_grad) return {gradients.scores};
  return {gradients.scores,
          at::sum_to(gradients.logits, mask->sym_sizes()).to(mask->scalar_type())};
}

}  // namespace

void check_mask_type(const Call& call, std::string_view name, const Tensor& mask) {
  call.check_device(name, mask);
  const ScalarType type = mask.scalar_type();
  call.check(type == at::kBool || type == at::kByte || type == at::kFloat || type == call.type,
             name, " must be bool, uint8, float32 or the type that the op runs in, ",
             Spelled{call.type}, ", but is ", Spelled{type});
}

void check_mask_sizes(const Call& call, std::string_view name, const Tensor& mask, Sizes scores) {
  call.check(mask.dim() == std::ssize(scores) && at::is_expandable_to(mask.sym_sizes(), scores),
             name, " must have the rank of the scores, ", scores.size(),
             ", and broadcast to their shape ", scores, ", but has shape ", mask.sym_sizes());
}

void run_softmax_forward(Call& call, const Softmax& softmax, const Tensor& scores,
                         const SoftmaxResults& results) {
  const auto [rows, cols] = Extent(scores);
  if (cols == 0 && results.stats.defined()) results.stats.zero_();
  call.launch(SoftmaxDropoutForward{
      .rows = rows,
      .cols = cols,
      .logits = describe_logits(call, softmax, scores, results.out),
      .dropout = describe_dropout(call, softmax),
      .out = Call::write(results.out),
      .stats = results.stats.defined() ? results.stats.mutable_data_ptr() : nullptr,
      .probabilities = Call::write(results.probabilities),
      .keep = Call::write(results.keep)});
}

void run_softmax_backward(Call& call, const Softmax& softmax, const Tensor& scores,
                          const SoftmaxResults& saved, const Tensor& grad_out,
                          const SoftmaxGradients& gradients) {
  const auto [rows, cols] = Extent(grad_out);
  call.launch(SoftmaxDropoutBackward{
      .rows = rows,
      .cols = cols,
      .grad_out = call.read(grad_out),
      .logits = describe_logits(call, softmax, scores, gradients.scores),
      .stats = saved.stats.defined() ? saved.stats.const_data_ptr() : nullptr,
      .probabilities = call.read(saved.probabilities),
      .dropout = describe_dropout(call, softmax),
      .grad_scores = Call::write(gradients.scores),
      .grad_logits = Call::write(gradients.logits),
      .out = Call::write(gradients.out)});
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string arguments =
      "Tensor scores, Tensor? mask, Tensor? key, float p, float scale, bool is_causal";
  define<softmax_dropout_forward>(library,
                                  "softmax_dropout_forward(" + arguments + ") -> (Tensor, Tensor)");
  define<softmax_dropout_backward>(
      library, "softmax_dropout_backward(Tensor grad_out, Tensor stats, " + arguments +
                   ", bool wants_mask_grad) -> Tensor[]");
}

}  // namespace torch_ext
