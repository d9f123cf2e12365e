// The attention core, softmax(Q K^T) V, on checked tensors. All are [batch, heads, length, size]
// views with any strides, so packed projections are read and their gradients written in place.
#pragma once

#include "ops/softmax/softmax_dropout.h"
#include "params/sequences.h"

namespace torch_ext {

struct Attention {
  Tensor query;
  Tensor key, value;  // may have fewer heads, as in grouped-query attention
  Softmax softmax;    // its masks have 4 dimensions
  Tensor out;
  Tensor stats;  // opmath, dense, [batch, heads, queries, 2]: the LSE, as SoftmaxStats

  // Apex's full tensors, [batch, heads, queries, keys]. Forward fills those that are defined. Given
  // the first two, backward needs neither `out` nor `stats`.
  struct Stored {
    Tensor probabilities, dropped, keep, scores;
  } stored;

  // Optional; dense bytes with the shape of `out`, which hold its next bits after rounding. Only
  // the fused backward reads `out`, and it needs these too.
  Tensor remainder;

  template <class Index = int64_t>
  Sequences<Index> queries() const {
    return Sequences<Index>(query.size(2));
  }
  template <class Index = int64_t>
  Sequences<Index> keys() const {
    return Sequences<Index>(key.size(2));
  }
};

// Whether a backward pass on a GPU could be fused, and so forward should keep a remainder.
bool has_remainder(ScalarType type, const SymInt& head_size, const SymInt& value_size);

struct AttentionGradients {
  Tensor query, key, value;
  std::array<Tensor, Logits::kMaxMasks> masks;  // optional; opmath, each with its mask's shape
  // For bias gradients; optional, and only the fused kernels fill them. Each is like one of the
  // three gradients, but fp32 and with a row for every HeadGradient::kSummedRows.
  std::array<Tensor, 3> row_sums;
};

// Throws if scaled_dot_product_attention would refuse these arguments.
void check_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                     const OptionalTensor& attn_mask, const OptionalTensor& padding_mask, double p);

// Each writes into the tensors that it is given, on the best path that takes them.
void attend(Call& call, const Attention& attention);
void attend_backward(Call& call, const Attention& attention, const Tensor& grad_out,
                     const AttentionGradients& gradients);

// Why the fused tensor-core kernels cannot take this pass, for the log; null if they can.
const char* fused_unsupported_reason(const Call& call, const Attention& attention,
                                     const AttentionGradients& gradients = {});
const char* fused_size_unsupported_reason(int64_t head_size, int64_t value_size);
void attend_fused(Call& call, const Attention& attention);
void attend_fused_backward(Call& call, const Attention& attention, const Tensor& grad_out,
                           const AttentionGradients& gradients);

// The general path, which takes every call: GEMMs and the softmax row kernel, on a block of queries
// at a time.
void attend_in_blocks(Call& call, const Attention& attention);
void attend_in_blocks_backward(Call& call, const Attention& attention, const Tensor& grad_out,
                               const AttentionGradients& gradients);

}  // namespace torch_ext
