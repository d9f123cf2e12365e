// Apex's entry points. torch_ext.raw spells out their sixteen argument lists, and hands the tensors
// over by the names that Apex gave them.
#include "bindings/bindings.h"
#include "ops/attention/block.h"

namespace torch_ext::bindings {
namespace {

constexpr BlockNames kSelfNames{"x",  "",   "Wqkv",  "bqkv", "",         "",
                                "Wo", "bo", "gamma", "beta", "pad_mask", "pad_mask"};
constexpr BlockNames kCrossNames{"xq", "xkv", "Wq",    "",     "Wkv",      "",
                                 "Wo", "",    "gamma", "beta", "pad_mask", "pad_mask"};

Tensor find(const Named& tensors, std::string_view name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? Tensor() : or_undefined(found->second);
}

Tensor require(const char* op, const Named& tensors, std::string_view name) {
  const Tensor tensor = find(tensors, name);
  TORCH_CHECK(tensor.defined(), op, ": ", name, " must be a tensor, but is None");
  return tensor;
}

void check_mask_kind(const Call& call, const Tensor& mask, bool is_additive) {
  call.check(mask.is_floating_point() == is_additive, "pad_mask must be ",
             is_additive ? "a float tensor" : "bool or uint8", " here, but is ",
             Spelled{mask.scalar_type()});
}

// Backward has no is_training, and Apex's wrappers give it p even after a forward pass that was not
// training. A training pass may keep everything too, so a mask's values cannot tell whether what it
// keeps was scaled by 1 / (1 - p). Its type tells, which also survives any copy.
constexpr ScalarType kUnscaledMask = at::kChar;

ScalarType keep_mask_type(bool is_training) {
  return is_training ? at::kByte : kUnscaledMask;
}

bool is_unscaled(const Tensor& keep) {
  return keep.scalar_type() == kUnscaledMask;
}

// The rate by which the forward pass that gave `keep` scaled.
DropoutSource forward_dropout(const Call& call, double p, const Tensor& keep) {
  const DropoutSource given = check_dropout(call, "p", p);
  return is_unscaled(keep) ? DropoutSource() : given;
}

void check_keep_mask(const Call& call, const char* name, const Tensor& mask, Sizes sizes) {
  call.check_device(name, mask);
  if (mask.scalar_type() != at::kBool && !is_unscaled(mask)) call.check_type(name, mask, at::kByte);
  call.check_sizes(name, mask, sizes, "as forward gave it");
}

// The softmax pair. Scores are [batch * heads, queries, keys].

void check_scores(const Call& call, const char* name, const Tensor& scores, int64_t heads) {
  call.check_rank(name, scores, 3, "[batch * heads, queries, keys]");
  call.check(heads > 0 && scores.size(0) % heads == 0,
             "heads must be positive and divide the first dimension of ", name, ", ",
             scores.size(0), ", but is ", heads);
}

Tensor by_heads(const Tensor& scores, int64_t heads) {
  return scores.unflatten(0, {scores.size(0) / heads, heads});
}

Softmax padded_softmax(const Call& call, const Tensor& scores, const Tensor& mask,
                       bool is_additive) {
  if (!mask.defined()) return {};
  check_mask_type(call, "pad_mask", mask);
  check_mask_kind(call, mask, is_additive);
  call.check_sizes("pad_mask", mask, {scores.size(0), scores.size(3)}, "batch, keys");
  return {.modifiers = {.masks = {{mask.unsqueeze(1).unsqueeze(1)}}}};
}

std::vector<Tensor> softmax_forward(const char* op, const Tensor& input, const OptionalTensor& mask,
                                    bool is_additive, int64_t heads, double p, bool is_training) {
  Call call(op, "input", input);
  check_scores(call, "input", input, heads);
  const Tensor scores = by_heads(input, heads);
  Softmax softmax = padded_softmax(call, scores, or_undefined(mask), is_additive);
  softmax.dropout = draw_dropout(call, "p", p, is_training);
  const Sizes sizes = input.sym_sizes();
  const Tensor dropped = call.empty(sizes), keep = call.empty(sizes, keep_mask_type(is_training)),
               probabilities = call.empty(sizes);
  if (!call.is_meta()) {
    call.log("row kernel");
    run_softmax_forward(
        call, softmax, scores,
        {by_heads(dropped, heads), {}, by_heads(probabilities, heads), by_heads(keep, heads)});
  }
  return {dropped, keep, probabilities};
}

Tensor softmax_backward(const char* op, const Tensor& dout, const Tensor& probabilities,
                        const Tensor& keep, int64_t heads, double p) {
  Call call(op, "P", probabilities);
  check_scores(call, "P", probabilities, heads);
  call.check_tensor("dout", dout, probabilities.sym_sizes(), "that of P");
  check_keep_mask(call, "M", keep, probabilities.sym_sizes());
  Softmax softmax{.dropout = forward_dropout(call, p, keep)};
  softmax.dropout.stored = keep;
  const Tensor grad = call.empty(dout.sym_sizes());
  if (!call.is_meta()) {
    call.log("row kernel, backward");
    run_softmax_backward(call, softmax, {}, {.probabilities = probabilities}, dout, {grad});
  }
  return grad;
}

// The block. Which names are present tells the variant.

const BlockNames& names_of(const Named& tensors) {
  return tensors.contains("xkv") ? kCrossNames : kSelfNames;
}

BlockTensors unmasked_inputs(const char* op, const Named& tensors) {
  const BlockNames& names = names_of(tensors);
  BlockTensors inputs;
  for (int i = 0; i < kPaddingMask; ++i) {
    if (tensors.contains(names[i])) inputs[i] = require(op, tensors, names[i]);
  }
  return inputs;
}

Named block_forward(const char* op, const Named& tensors, bool is_time_mask, bool is_additive,
                    int64_t heads, double p, bool is_training) {
  const BlockNames& names = names_of(tensors);
  BlockTensors inputs = unmasked_inputs(op, tensors);
  Call call(op, names[kInput], inputs[kInput]);
  if (const Tensor mask = find(tensors, "pad_mask"); mask.defined()) {
    check_mask_kind(call, mask, is_additive);
    inputs[is_time_mask ? kTimeMask : kPaddingMask] = mask;
  }
  const AttentionBlock block(call, inputs, names,
                             {heads, draw_dropout(call, "p", p, is_training, 2)});

  BlockState state = block.allocate_state(call.device);
  const at::SymDimVector sizes{block.batch, heads, block.queries, block.keys};
  state.stored.dropped = call.empty(sizes);
  state.stored.keep = call.empty(sizes, keep_mask_type(is_training));
  (is_additive ? state.stored.scores : state.stored.probabilities) = call.empty(sizes);
  if (state.normed.defined()) {
    state.residual_keep = call.empty(state.normed.sym_sizes(), keep_mask_type(is_training));
  }
  const Tensor out = block.forward(state);

  const auto merged = [](const Tensor& by_head) {
    return by_head.defined() ? by_head.flatten(0, 1) : by_head;
  };
  return {{"normed", state.normed},
          {"mean", state.mean},
          {"invvar", state.rstd},
          {tensors.contains("xkv") ? "q" : "qkv", state.projected},
          {"kv", state.projected_memory},
          {"scores", merged(state.stored.scores)},
          {"P", merged(state.stored.probabilities)},
          {"Pd", merged(state.stored.dropped)},
          {"M", merged(state.stored.keep)},
          {"context",
           state.context.view_symint({block.queries, block.batch * heads, block.width / heads})},
          {"M2", state.residual_keep},
          {"out", out}};
}

BlockState check_state(Call& call, const AttentionBlock& block, const Named& tensors,
                       int64_t heads) {
  BlockState state = block.allocate_state(at::kMeta);
  const auto take = [&](const char* name, Sizes sizes, ScalarType type) {
    const Tensor tensor = require(call.op, tensors, name);
    call.check_type(name, tensor, type);
    call.check_sizes(name, tensor, sizes, "as forward gave it");
    return tensor;
  };
  const auto replace = [&](const char* name, Tensor& expected) {
    if (expected.defined()) expected = take(name, expected.sym_sizes(), expected.scalar_type());
  };
  replace("normed", state.normed);
  replace("mean", state.mean);
  replace("invvar", state.rstd);
  replace(tensors.contains("xkv") ? "q" : "qkv", state.projected);
  replace("kv", state.projected_memory);
  state.context =
      take("context", {block.queries, block.batch * heads, block.width / heads}, call.type)
          .reshape_symint(state.context.sym_sizes());
  state.stats.reset();

  const at::SymDimVector sizes{block.batch * heads, block.queries, block.keys};
  state.stored.dropped = by_heads(take("Pd", sizes, call.type), heads);
  check_keep_mask(call, "M", find(tensors, "M"), sizes);
  state.stored.keep = by_heads(find(tensors, "M"), heads);
  if (state.normed.defined()) {
    state.residual_keep = find(tensors, "M2");
    check_keep_mask(call, "M2", state.residual_keep, state.normed.sym_sizes());
    call.check(is_unscaled(state.residual_keep) == is_unscaled(state.stored.keep),
               "M and M2 must come from one forward pass, but only one of them is int8, as it is "
               "outside training");
  }
  if (!tensors.contains("scores")) {
    state.stored.probabilities = by_heads(take("P", sizes, call.type), heads);
    return state;
  }
  const Tensor scores = by_heads(take("scores", sizes, call.type), heads);
  const Softmax softmax =
      padded_softmax(call, scores, find(tensors, "pad_mask"), /*is_additive=*/true);
  state.stored.probabilities = call.empty(scores.sym_sizes());
  if (!call.is_meta()) run_softmax_forward(call, softmax, scores, {state.stored.probabilities});
  return state;
}

// The gradients, under the names of their inputs.
Named block_backward(const char* op, const Named& tensors, bool has_biases, int64_t heads,
                     double p) {
  const BlockNames& names = names_of(tensors);
  const BlockTensors inputs = unmasked_inputs(op, tensors);
  Call call(op, names[kInput], inputs[kInput]);
  const AttentionBlock block(call, inputs, names,
                             {heads, forward_dropout(call, p, require(op, tensors, "M"))});
  const Tensor dout = find(tensors, "dout");
  call.check_tensor("dout", dout, inputs[kInput].sym_sizes(), "that of the output");

  std::bitset<kBlockInputs> wanted;
  for (int i = 0; i < kBlockInputs; ++i) wanted[i] = inputs[i].defined();
  wanted[kInBias] = wanted[kOutBias] = has_biases;
  const BlockTensors grads = block.backward(check_state(call, block, tensors, heads), dout, wanted);
  Named results;
  for (int i = 0; i < kBlockInputs; ++i) {
    if (wanted[i]) results[names[i]] = grads[i];
  }
  return results;
}

}  // namespace

void bind_attention(py::module_& module) {
  bind(module, "softmax_forward", softmax_forward, "op", "input", "pad_mask", "is_additive",
       "heads", "p", "is_training");
  bind(module, "softmax_backward", softmax_backward, "op", "dout", "P", "M", "heads", "p");
  bind(module, "block_forward", block_forward, "op", "tensors", "is_time_mask", "is_additive",
       "heads", "p", "is_training");
  bind(module, "block_backward", block_backward, "op", "tensors", "has_biases", "heads", "p");
}

}  // namespace torch_ext::bindings
