// The attention block: optional layer norm, projections, attention, output projection, and with the
// norm a residual. Apex's six variants and torch.nn's module are all this block.
#pragma once

#include <array>
#include <bitset>

#include "ops/attention/core.h"

namespace torch_ext {

// Cross-attention takes K and V from the memory, an encoder's output, and kInWeight projects the
// input to Q. Self-attention has no memory, and kInWeight projects the input to all three.
// Biases and masks are optional; gamma and beta ask for the norm and the residual.
enum BlockInput {
  kInput,
  kMemory,
  kInWeight,
  kInBias,
  kMemoryWeight,
  kMemoryBias,
  kOutWeight,
  kOutBias,
  kGamma,
  kBeta,
  kPaddingMask,  // [batch, keys]
  kTimeMask,     // [queries, keys] or [batch * heads, queries, keys]
  kBlockInputs
};

using BlockTensors = std::array<Tensor, kBlockInputs>;
using BlockNames = std::array<const char*, kBlockInputs>;

// As the ops' schemas and Python know them.
constexpr BlockNames kBlockInputNames{"input",         "memory",      "in_weight",    "in_bias",
                                      "memory_weight", "memory_bias", "out_weight",   "out_bias",
                                      "gamma",         "beta",        "padding_mask", "time_mask"};

struct BlockOptions {
  int64_t heads;
  DropoutSource dropout;        // one use for the probabilities, and one for the residual
  std::optional<double> scale;  // by default 1 / sqrt(head size)
  bool is_causal = false;
  bool is_interleaved = true;  // packed rows are [heads, 3, size], not [3, heads, size]
  bool is_batch_first = false;
  bool has_own_residual_type = false;  // as under autocast: the input and output need not be cast
  bool keeps_remainder = false;        // of attention's output: see Attention::remainder
};

// What forward leaves for backward. Activations are laid out as the input is.
struct BlockState {
  Tensor normed, mean, rstd;
  Tensor projected, projected_memory, context;
  Tensor stats, remainder;
  Attention::Stored stored;  // for raw only, as is the next
  Tensor residual_keep;
};

class AttentionBlock {
 public:
  // Checks everything.
  AttentionBlock(Call& call, BlockTensors inputs, const BlockNames& names, BlockOptions options);

  SymInt batch, queries, keys, width;

  // Backward calls this on the device meta, for the sizes and types that a saved state must have.
  BlockState allocate_state(c10::Device device) const;
  Tensor forward(const BlockState& state) const;
  // A bias need not be among the inputs for its gradient to be wanted.
  BlockTensors backward(const BlockState& state, const Tensor& grad_out,
                        std::bitset<kBlockInputs> wanted) const;

 private:
  bool has(BlockInput input) const { return inputs_[input].defined(); }
  at::SymDimVector activation_sizes(const SymInt& length, int64_t parts) const;
  void check_weights(const BlockNames& names) const;
  void check_masks(const BlockNames& names);
  Tensor heads_of(const Tensor& packed, int64_t part, int64_t parts) const;
  std::array<Tensor, 3> split(const Tensor& projected, const Tensor& projected_memory) const;
  Attention attention(const BlockState& state) const;
  BlockTensors allocate_gradients(std::bitset<kBlockInputs> wanted) const;

  Call& call_;
  BlockTensors inputs_;
  BlockOptions options_;
  c10::SmallVector<std::pair<BlockInput, Tensor>, 2> masks_;  // with 4 dimensions
};

// Throws if the module named `op` would refuse these arguments.
void check_attention_block(const std::string& op, const BlockTensors& inputs, double p,
                           const BlockOptions& options);

}  // namespace torch_ext
