// The ops through which the modules run an attention block. They have some twenty arguments, so
// they read them from the dispatcher's stack by name.
#include <algorithm>

#include "ops/attention/block.h"
#include "ops/common/registry.h"

namespace torch_ext {
namespace {

// What a module's messages call the inputs.
constexpr BlockNames kModuleNames{"query",
                                  "key",
                                  "in_proj_weight",
                                  "in_proj_bias",
                                  "in_proj_weight_kv",
                                  "in_proj_bias_kv",
                                  "out_proj_weight",
                                  "out_proj_bias",
                                  "the norm's weight",
                                  "the norm's bias",
                                  "key_padding_mask",
                                  "attn_mask"};

// Forward returns those of these that are defined, and backward takes them back in that order.
constexpr std::array kState{&BlockState::normed,
                            &BlockState::mean,
                            &BlockState::rstd,
                            &BlockState::projected,
                            &BlockState::projected_memory,
                            &BlockState::context,
                            &BlockState::stats,
                            &BlockState::remainder};

// A checked block. `op` is the module's name, for messages, and must outlive this.
class ModuleCall {
 public:
  ModuleCall(const std::string& op, const BlockTensors& inputs, const Tensor& seeds, double p,
             const BlockOptions& options)
      : call(op.c_str(), kModuleNames[typed_input(options)], inputs[typed_input(options)]),
        block(call, inputs, kModuleNames, with_dropout(options, seeds, p)) {}

  Call call;
  AttentionBlock block;

 private:
  // The input whose type the block computes in.
  static BlockInput typed_input(const BlockOptions& options) {
    return options.has_own_residual_type ? kInWeight : kInput;
  }

  BlockOptions with_dropout(BlockOptions options, const Tensor& seeds, double p) const {
    options.dropout = check_dropout(call, "dropout", p, seeds, /*uses=*/2);
    return options;
  }
};

// Takes an op's arguments off the stack.
class Arguments {
 public:
  Arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : schema_(op.schema()), values_(torch::jit::pop(stack, schema_.arguments().size())) {}

  const c10::IValue& operator[](std::string_view name) const {
    return values_[schema_.argumentIndexWithName(name).value()];
  }

  Tensor tensor(std::string_view name) const {
    return or_undefined((*this)[name].toOptional<Tensor>());
  }

  ModuleCall module_call() const {
    const Arguments& given = *this;
    BlockTensors inputs;
    for (int i = 0; i < kBlockInputs; ++i) inputs[i] = tensor(kBlockInputNames[i]);
    return {given["op"].toStringRef(),
            inputs,
            tensor("seeds"),
            given["p"].toDouble(),
            {.heads = given["heads"].toInt(),
             .scale = given["scale"].toOptional<double>(),
             .is_causal = given["is_causal"].toBool(),
             .is_interleaved = given["is_interleaved"].toBool(),
             .is_batch_first = given["is_batch_first"].toBool(),
             .has_own_residual_type = given["has_own_residual_type"].toBool(),
             .keeps_remainder = given["keeps_remainder"].toBool()}};
  }

 private:
  const c10::FunctionSchema& schema_;
  const std::vector<c10::IValue> values_;
};

// Returns the output, and then the state that backward needs.
void multihead_attention_forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments given(op, *stack);
  const ModuleCall module = given.module_call();
  const BlockState state = module.block.allocate_state(module.call.device);
  std::vector results{module.block.forward(state)};
  for (const auto member : kState) {
    if ((state.*member).defined()) results.push_back(state.*member);
  }
  torch::jit::push(*stack, std::move(results));
}

BlockState check_state(const ModuleCall& module, const std::vector<Tensor>& saved) {
  BlockState state = module.block.allocate_state(at::kMeta);
  size_t next = 0;
  for (const auto member : kState) {
    Tensor& slot = state.*member;
    if (!slot.defined()) continue;
    module.call.check(next < saved.size(), "state must hold all that forward gave, but holds only ",
                      saved.size(), " tensors");
    const Tensor& given = saved[next++];
    module.call.check_type("state", given, slot.scalar_type());
    module.call.check_sizes("state", given, slot.sym_sizes(), "as forward gave it");
    slot = given.contiguous();
  }
  return state;
}

// Returns the gradients of the inputs that `wanted` names, in its order.
void multihead_attention_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments given(op, *stack);
  const ModuleCall module = given.module_call();
  const Tensor input = given.tensor("input"), grad_out = given.tensor("grad_out");
  module.call.check_type("grad_out", grad_out, input.scalar_type());
  module.call.check_sizes("grad_out", grad_out, input.sym_sizes(), "that of query");

  std::vector<int64_t> order;
  std::bitset<kBlockInputs> wanted;
  for (const c10::IValue& name : given["wanted"].toListRef()) {
    const auto found = std::ranges::find(kBlockInputNames, name.toStringRef());
    module.call.check(found != kBlockInputNames.end(), "wanted must name inputs, but has ", name);
    wanted.set(order.emplace_back(found - kBlockInputNames.begin()));
  }

  const BlockState state = check_state(module, given["state"].toTensorVector());
  const BlockTensors gradients = module.block.backward(state, grad_out, wanted);
  std::vector<Tensor> results;
  for (const int64_t index : order) results.push_back(gradients[index]);
  torch::jit::push(*stack, std::move(results));
}

}  // namespace

void check_attention_block(const std::string& op, const BlockTensors& inputs, double p,
                           const BlockOptions& options) {
  ModuleCall(op, inputs, {}, p, options);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  std::string arguments;
  for (const char* name : kBlockInputNames) arguments += c10::str("Tensor? ", name, ", ");
  arguments +=
      "Tensor? seeds, str op, int heads, float p, float? scale, bool is_causal, "
      "bool is_interleaved, bool is_batch_first, bool has_own_residual_type, bool keeps_remainder";
  define(library, "multihead_attention_forward(" + arguments + ") -> Tensor[]",
         torch::CppFunction::makeFromBoxedFunction<multihead_attention_forward>());
  define(library,
         "multihead_attention_backward(Tensor grad_out, Tensor[] state, str[] wanted, " +
             arguments + ") -> Tensor[]",
         torch::CppFunction::makeFromBoxedFunction<multihead_attention_backward>());
}

}  // namespace torch_ext
