// Attention's general path. Scores exist for one block of queries at a time, in fp32, and backward
// computes them again, so memory is linear in the lengths.
#include <ATen/ExpandUtils.h>

#include "ops/attention/score_blocks.h"
#include "ops/common/gemm.h"

namespace torch_ext {
namespace {

// P is rounded to the call's type only where it is stored, or the GEMMs need that.
ScalarType probability_type(const Call& call, const Attention& attention) {
  return attention.stored.dropped.defined() ? call.type : gemm_operand_type(call.device, call.type);
}

// A block's keys and values as GEMM operands, converted once for all the blocks that share them.
struct KeysAndValues {
  Tensor key, value;

  void advance(const Call& call, const Attention& attention, const ScoreBlock& block) {
    if (!block.starts_keys()) return;
    const ScalarType type = gemm_operand_type(call.device, call.type);
    key = block.matrices(block.of_all_keys(attention.key).to(type));
    value = block.matrices(block.of_all_keys(attention.value).to(type));
  }
};

// No block writes the gradients of an item that has no queries.
void zero_unseen_keys(const Attention& attention, const AttentionGradients& gradients) {
  const auto zero = [&](Sequence<int64_t> keys) {
    gradients.key.narrow(2, keys.offset, keys.length).zero_();
    gradients.value.narrow(2, keys.offset, keys.length).zero_();
  };
  const Sequences<int64_t> sequences = attention.sequences();
  if (attention.query.size(1) * sequences.query_rows == 0) return zero({0, sequences.key_rows});
  for (int64_t index = 0; sequences.is_packed() && index < sequences.items(); ++index) {
    const Item<int64_t> item = sequences[index];
    if (item.queries.length == 0 && item.keys.length > 0) zero(item.keys);
  }
}

// Calls body(call, state, block) for each block. The blocks of one run share a `State`.
template <class State, class Body>
void for_each_block(Call& call, const Attention& attention, Independence independence, Body body) {
  for_each_run(call, attention, independence, [&](Call& own_call, std::span<const ScoreBlock> run) {
    State state;
    for (const ScoreBlock& block : run) {
      const Call::Scope copies(own_call);
      body(own_call, state, block);
    }
  });
}

}  // namespace

void attend_in_blocks(Call& call, const Attention& attention) {
  const Attention::Stored& stored = attention.stored;
  const ScalarType type = probability_type(call, attention);
  const auto run = [&](Call& call, KeysAndValues& operands, const ScoreBlock& block) {
    operands.advance(call, attention, block);
    const Tensor query = block.matrices(block.of_queries(attention.query));
    const Tensor scores =
        block.as_queries(gemm(call.opmath, query, block.visible(operands.key).mT()));
    if (stored.scores.defined())
      block.of_scores(stored.scores).copy_(scores.mul(attention.softmax.modifiers.scale));

    const Tensor dropped = stored.dropped.defined() ? block.of_scores(stored.dropped)
                                                    : call.empty(scores.sym_sizes(), type);
    const Tensor stats = block.of_queries(attention.stats);
    const bool has_gaps = stats.defined() && !stats.is_contiguous();
    const Tensor dense_stats = has_gaps ? call.empty(stats.sym_sizes(), call.opmath) : stats;
    run_softmax_forward(call, block.softmax(), scores,
                        {dropped, dense_stats, block.of_scores(stored.probabilities),
                         block.of_scores(stored.keep)});
    if (has_gaps) stats.copy_(dense_stats);
    block.of_queries(attention.out)
        .copy_(
            block.as_queries(gemm(type, block.matrices(dropped), block.visible(operands.value))));
  };
  for_each_block<KeysAndValues>(call, attention, {}, run);
}

void attend_in_blocks_backward(Call& call, const Attention& attention, const Tensor& grad_out,
                               const AttentionGradients& gradients) {
  const Attention::Stored& stored = attention.stored;
  const ScalarType type = probability_type(call, attention);
  bool wants_mask_grads = false;
  Independence independence;
  for (const Tensor& grad : gradients.masks) {
    if (!grad.defined()) continue;
    grad.zero_();
    wants_mask_grads = true;
    // Where a mask broadcasts, every block adds to the same gradient.
    independence.of_items &= grad.size(0) > 1;
    independence.of_heads &= grad.size(1) > 1;
  }
  zero_unseen_keys(attention, gradients);

  using State = std::pair<KeysAndValues, KeysAndValues>;
  const auto run = [&](Call& call, State& state, const ScoreBlock& block) {
    auto& [operands, sums] = state;
    operands.advance(call, attention, block);
    const Tensor key = block.visible(operands.key), value = block.visible(operands.value);
    const Tensor query = block.matrices(block.of_queries(attention.query).to(key.scalar_type()));
    const Tensor grad = block.matrices(block.of_queries(grad_out).to(key.scalar_type()));

    // Through the softmax. These scores may be rounded otherwise than forward's were: by a fused
    // kernel, in other blocks or by other threads. Beside forward's row maximum, a large score's
    // last bit would become a huge factor, so each row is normalised anew.
    const Tensor grad_dropped = block.as_queries(gemm(call.opmath, grad, value.mT()));
    const Sizes sizes = grad_dropped.sym_sizes();
    SoftmaxGradients grads{call.empty(sizes, type)};
    if (wants_mask_grads) grads.logits = call.empty(sizes, call.opmath);
    Tensor scores;
    if (!stored.probabilities.defined()) {
      scores = block.as_queries(gemm(call.opmath, query, key.mT()));
      grads.out = call.empty(sizes, type);
    }
    run_softmax_backward(call, block.softmax(), scores,
                         {.probabilities = block.of_scores(stored.probabilities)}, grad_dropped,
                         grads);
    for (const Tensor& total : gradients.masks) {
      if (!total.defined()) continue;
      const Tensor part = block.of_scores(total);
      part.add_(at::sum_to(grads.logits, part.sizes()));
    }

    // dQ is written at once. dK and dV are accumulated, and written after the run's last block.
    const Tensor grad_scores = block.matrices(grads.scores);
    block.of_queries(gradients.query).copy_(block.as_queries(gemm(type, grad_scores, key)));
    const auto add = [&](const Tensor& target, Tensor& sum, const Tensor& a, const Tensor& b) {
      const Tensor part = block.of_all_keys(target);
      if (block.starts_keys() && a.size(1) == part.size(2)) {
        sum = gemm(call.opmath, a, b);
      } else {
        if (block.starts_keys())
          sum = a.new_zeros({a.size(0), part.size(2), b.size(2)}, call.opmath);
        const Tensor seen = block.visible(sum);
        gemm_into(seen, a, b, seen);
      }
      if (block.ends_keys()) part.copy_(sum.view(part.sizes()));
    };
    const Tensor dropped = scores.defined() ? grads.out : block.of_scores(stored.dropped);
    add(gradients.key, sums.key, grad_scores.mT(), query);
    add(gradients.value, sums.value, block.matrices(dropped).mT(), grad);
  };
  for_each_block<State>(call, attention, independence, run);
}

}  // namespace torch_ext
