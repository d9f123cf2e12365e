#include "ops/attention/block.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>

#include "ops/common/gemm.h"
#include "ops/norm/norm.h"
#include "params/attention.h"

namespace torch_ext {
namespace {

constexpr double kNormEps = 1e-5;

Tensor as_matrix(const Tensor& activations) {
  return activations.flatten(0, 1);
}

// out = input weight^T + bias, where `out` may have any float type.
void project(const Call& call, const Tensor& out, const Tensor& input, const Tensor& weight,
             const Tensor& bias = {}) {
  if (out.scalar_type() == call.type || out.scalar_type() == call.opmath) {
    gemm_into(as_matrix(out), as_matrix(input), weight.t(), bias);
  } else {
    as_matrix(out).copy_(gemm(call.opmath, as_matrix(input), weight.t(), bias));
  }
}

// Fills those of a projection's gradients that are defined. `row_sums`, if there are any, are
// partial sums of the rows of grad_out, which spare the bias a pass over it.
void project_backward(const Call& call, const Tensor& grad_out, const Tensor& input,
                      const Tensor& weight, const Tensor& grad_input, const Tensor& grad_weight,
                      Tensor grad_bias, const Tensor& row_sums = {}) {
  if (grad_input.defined()) project(call, grad_input, grad_out, weight.t());
  if (grad_weight.defined()) gemm_into(grad_weight, as_matrix(grad_out).t(), as_matrix(input));
  if (!grad_bias.defined()) return;
  if (row_sums.defined()) {
    grad_bias.copy_(as_matrix(row_sums).sum(0));
  } else {
    at::sum_out(grad_bias, as_matrix(grad_out), 0);
  }
}

}  // namespace

AttentionBlock::AttentionBlock(Call& call, BlockTensors inputs, const BlockNames& names,
                               BlockOptions options)
    : call_(call), inputs_(std::move(inputs)), options_(std::move(options)) {
  const char* layout =
      options_.is_batch_first ? "[batch, length, width]" : "[length, batch, width]";
  const int time_dim = options_.is_batch_first ? 1 : 0;
  const Tensor &input = inputs_[kInput], &memory = inputs_[kMemory];
  call.check_device(names[kInput], input);
  call.check_rank(names[kInput], input, 3, layout);
  if (!options_.has_own_residual_type || !has(kGamma) || !is_float(input.scalar_type())) {
    call.check_type(names[kInput], input);
  }
  batch = input.sym_size(1 - time_dim);
  queries = keys = input.sym_size(time_dim);
  width = input.sym_size(2);
  if (has(kMemory)) {
    call.check_rank(names[kMemory], memory, 3, layout);
    keys = memory.sym_size(time_dim);
    call.check_tensor(names[kMemory], memory, activation_sizes(keys, 1),
                      c10::str("the batch and width of ", names[kInput]));
  }
  check_weights(names);
  call.check(options_.heads > 0 && width % options_.heads == 0,
             "heads must be positive and divide the width, ", width, ", but is ", options_.heads);
  check_masks(names);
}

void AttentionBlock::check_weights(const BlockNames& names) const {
  const std::string meaning =
      c10::str("for ", names[kInput], " of shape ", inputs_[kInput].sym_sizes());
  const auto check_projection = [&](BlockInput weight, BlockInput bias, int64_t parts) {
    call_.check_tensor(names[weight], inputs_[weight], {width * parts, width}, meaning);
    if (has(bias)) call_.check_tensor(names[bias], inputs_[bias], {width * parts}, meaning);
  };
  check_projection(kInWeight, kInBias, has(kMemory) ? 1 : 3);
  if (has(kMemory)) check_projection(kMemoryWeight, kMemoryBias, 2);
  check_projection(kOutWeight, kOutBias, 1);
  if (!has(kGamma) && !has(kBeta)) return;
  for (const BlockInput weight : {kGamma, kBeta}) {
    call_.check_device(names[weight], inputs_[weight]);
    if (!options_.has_own_residual_type) call_.check_type_or_opmath(names[weight], inputs_[weight]);
    call_.check_sizes(names[weight], inputs_[weight], {width}, meaning);
  }
}

void AttentionBlock::check_masks(const BlockNames& names) {
  if (const Tensor& mask = inputs_[kPaddingMask]; mask.defined()) {
    check_mask_type(call_, names[kPaddingMask], mask);
    call_.check_sizes(names[kPaddingMask], mask, {batch, keys}, "batch, keys");
    masks_.emplace_back(kPaddingMask, mask.unsqueeze(1).unsqueeze(1));
  }
  if (const Tensor& mask = inputs_[kTimeMask]; mask.defined()) {
    check_mask_type(call_, names[kTimeMask], mask);
    if (mask.dim() == 3 && !options_.is_interleaved) {
      call_.check_sizes(names[kTimeMask], mask, {batch * options_.heads, queries, keys},
                        "batch * heads, queries, keys");
      masks_.emplace_back(kTimeMask, mask.view_symint({batch, options_.heads, queries, keys}));
    } else {
      call_.check_sizes(names[kTimeMask], mask, {queries, keys}, "queries, keys");
      masks_.emplace_back(kTimeMask, mask.unsqueeze(0).unsqueeze(0));
    }
  }
}

at::SymDimVector AttentionBlock::activation_sizes(const SymInt& length, int64_t parts) const {
  if (options_.is_batch_first) return {batch, length, width * parts};
  return {length, batch, width * parts};
}

BlockState AttentionBlock::allocate_state(c10::Device device) const {
  const auto empty = [&](Sizes sizes, ScalarType type) {
    return at::empty_symint(sizes, at::TensorOptions(device).dtype(type));
  };
  BlockState state;
  if (has(kGamma)) {
    state.normed = empty(activation_sizes(queries, 1), call_.type);
    const ScalarType opmath = opmath_type(inputs_[kInput].scalar_type());
    state.mean = empty({queries * batch}, opmath);
    state.rstd = empty({queries * batch}, opmath);
  }
  state.projected = empty(activation_sizes(queries, has(kMemory) ? 1 : 3), call_.type);
  if (has(kMemory)) state.projected_memory = empty(activation_sizes(keys, 2), call_.type);
  state.context = empty(activation_sizes(queries, 1), call_.type);
  state.stats = empty({batch, options_.heads, queries, 2}, call_.opmath);
  const SymInt head_size = width / options_.heads;
  if (options_.keeps_remainder && has_remainder(call_.type, head_size, head_size))
    state.remainder = empty({batch, options_.heads, queries, head_size}, at::kByte);
  return state;
}

// One of the `parts` that are packed in the last dimension, as [batch, heads, length, size].
Tensor AttentionBlock::heads_of(const Tensor& packed, int64_t part, int64_t parts) const {
  const int64_t heads = options_.heads, size = packed.size(2) / (heads * parts);
  const Tensor split = options_.is_interleaved
                           ? packed.unflatten(2, {heads, parts, size}).select(3, part)
                           : packed.unflatten(2, {parts, heads, size}).select(2, part);
  return options_.is_batch_first ? split.transpose(1, 2) : split.permute({1, 2, 0, 3});
}

std::array<Tensor, 3> AttentionBlock::split(const Tensor& projected,
                                            const Tensor& projected_memory) const {
  if (!has(kMemory)) {
    return {heads_of(projected, 0, 3), heads_of(projected, 1, 3), heads_of(projected, 2, 3)};
  }
  return {heads_of(projected, 0, 1), heads_of(projected_memory, 0, 2),
          heads_of(projected_memory, 1, 2)};
}

Attention AttentionBlock::attention(const BlockState& state) const {
  const auto [query, key, value] = split(state.projected, state.projected_memory);
  Softmax softmax{.modifiers = {.scale = scale_or_default(options_.scale, query.size(3))},
                  .dropout = options_.dropout.use(0)};
  softmax.dropout.stored = state.stored.keep;
  if (options_.is_causal) softmax.window = Window<int64_t>::causal_upper_left();
  for (const auto& [input, values] : masks_) softmax.modifiers.masks.push_back({values});
  return {query,       key,          value,          softmax, heads_of(state.context, 0, 1),
          state.stats, state.stored, state.remainder};
}

Tensor AttentionBlock::forward(const BlockState& state) const {
  const Tensor& input = inputs_[kInput];
  const Tensor out = call_.empty(input.sym_sizes(), input.scalar_type());
  if (call_.is_meta()) return out;

  if (has(kGamma)) {
    // The norm's kernel rounds to any type, but fp64 mixes with no other: `out` then stands in.
    const Tensor& normed = opmath_type(input.scalar_type()) == call_.opmath ? state.normed : out;
    norm_forward(call_, {input, 1, inputs_[kGamma], state.mean, state.rstd}, inputs_[kBeta],
                 kNormEps, normed);
    if (!normed.is_same(state.normed)) state.normed.copy_(normed);
  }
  project(call_, state.projected, has(kGamma) ? state.normed : input, inputs_[kInWeight],
          inputs_[kInBias]);
  if (has(kMemory)) {
    project(call_, state.projected_memory, inputs_[kMemory], inputs_[kMemoryWeight],
            inputs_[kMemoryBias]);
  }

  Attention core = attention(state);
  core.softmax.dropout.stored.reset();  // forward writes that mask
  attend(call_, core);

  project(call_, out, state.context, inputs_[kOutWeight], inputs_[kOutBias]);
  if (has(kGamma))
    dropout_add(call_, options_.dropout.use(1), out, input, out, state.residual_keep);
  return out;
}

BlockTensors AttentionBlock::allocate_gradients(std::bitset<kBlockInputs> wanted) const {
  BlockTensors gradients;
  for (int i = 0; i < kBlockInputs; ++i) {
    if (!wanted[i]) continue;
    const bool is_bias = i == kInBias || i == kMemoryBias || i == kOutBias;
    const Tensor& like = inputs_[is_bias ? i - 1 : i];
    call_.check(like.defined(), "wanted must name only inputs that are present, but ",
                kBlockInputNames[i], " is None");
    gradients[i] =
        call_.empty(like.sym_sizes().slice(0, is_bias ? 1 : like.dim()), like.scalar_type());
  }
  return gradients;
}

BlockTensors AttentionBlock::backward(const BlockState& state, const Tensor& grad_out,
                                      std::bitset<kBlockInputs> wanted) const {
  const Tensor& input = inputs_[kInput];
  BlockTensors grads = allocate_gradients(wanted);
  if (call_.is_meta()) return grads;
  const auto like = [&](const Tensor& tensor) {
    return tensor.defined() ? call_.empty(tensor.sym_sizes(), tensor.scalar_type()) : Tensor();
  };

  // The residual's dropout, and the output projection.
  Tensor grad_projection = grad_out;
  DropoutSource residual_dropout = options_.dropout.use(1);
  residual_dropout.stored = state.residual_keep;
  if (has(kGamma) && residual_dropout) {
    grad_projection = like(grad_out);
    dropout_add(call_, residual_dropout, grad_out, {}, grad_projection);
  }
  const Tensor grad_context = like(state.context);
  project_backward(call_, call_.dense(grad_projection, call_.type), state.context,
                   inputs_[kOutWeight], grad_context, grads[kOutWeight], grads[kOutBias]);

  // The attention, whose gradients land packed as the projections are.
  const Tensor grad_projected = like(state.projected), grad_memory = like(state.projected_memory);
  const auto [grad_query, grad_key, grad_value] = split(grad_projected, grad_memory);
  AttentionGradients core{grad_query, grad_key, grad_value};
  for (size_t i = 0; i < masks_.size(); ++i) {
    if (wanted[masks_[i].first])
      core.masks[i] = call_.empty(masks_[i].second.sym_sizes(), call_.opmath);
  }
  const Attention forward_core = attention(state);
  Tensor row_sums, memory_row_sums;
  if ((wanted[kInBias] || wanted[kMemoryBias]) &&
      !fused_unsupported_reason(call_, forward_core, core)) {
    const auto empty_sums = [&](const SymInt& length, int64_t parts) {
      const int64_t rows = ceil_div(length.expect_int(), HeadGradient::kSummedRows);
      return call_.empty(activation_sizes(rows, parts), at::kFloat);
    };
    row_sums = empty_sums(queries, has(kMemory) ? 1 : 3);
    if (has(kMemory)) memory_row_sums = empty_sums(keys, 2);
    core.row_sums = split(row_sums, memory_row_sums);
  }
  attend_backward(call_, forward_core, heads_of(grad_context, 0, 1), core);
  for (size_t i = 0; i < masks_.size(); ++i) {
    const Tensor& grad = grads[masks_[i].first];
    if (grad.defined()) grad.copy_(core.masks[i].view(grad.sizes()));
  }

  // The input projections, and the norm.
  if (has(kMemory)) {
    project_backward(call_, grad_memory, inputs_[kMemory], inputs_[kMemoryWeight], grads[kMemory],
                     grads[kMemoryWeight], grads[kMemoryBias], memory_row_sums);
  }
  const bool needs_norm = has(kGamma) && (wanted[kInput] || wanted[kGamma] || wanted[kBeta]);
  const Tensor grad_normed = needs_norm ? like(input) : grads[kInput];
  project_backward(call_, grad_projected, has(kGamma) ? state.normed : input, inputs_[kInWeight],
                   grad_normed, grads[kInWeight], grads[kInBias], row_sums);
  if (needs_norm) {
    norm_backward(call_, {input, 1, inputs_[kGamma], state.mean, state.rstd}, grad_normed,
                  {.dx = grads[kInput],
                   .dgamma = grads[kGamma],
                   .dbeta = grads[kBeta],
                   .residual_grad = grad_out});
  }
  return grads;
}

}  // namespace torch_ext
