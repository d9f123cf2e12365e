// Masked softmax with dropout, forward and backward.
//
// A row group holds its row in registers. Forward reads the scores and writes the result. Backward
// recomputes P from the scores and the row's LSE, and the dropout from the seed, so both passes
// together move 5 elements per score. What lies past the window is not read.
#include "params/softmax.h"

#include "cuda/common/dropout.cuh"
#include "cuda/common/math.cuh"
#include "cuda/common/row_group.cuh"

namespace torch_ext::cuda {

// A bit for each of a thread's bytes of a mask, set where the byte is not zero.
template <class Group>
__device__ __forceinline__ uint32_t load_mask_bits(const ConstRows& rows, const Group& group,
                                                   Span chunk) {
  Pack<uint8_t> bytes[Group::kPacks];
  group.load(rows, chunk, bytes);
  return nonzero_bits(bytes);
}

// Whether scores of type S may be a block of a larger problem: see ScorePositions.
template <class S>
constexpr bool kMayBeBlock = sizeof(S) > 2;

template <class S, class Params>
__device__ __forceinline__ RowPosition position_of(const Params& params, int64_t row) {
  const ScorePositions& positions = params.logits.positions;
  return kMayBeBlock<S> ? positions.of_block(row, params.cols)
                        : positions.of_whole(row, params.cols);
}

template <class S, class Params, class Group>
__device__ __forceinline__ Kept draw(const Params& params, const Group& group,
                                     const RowPosition& position, Span chunk) {
  const Dropout& dropout = params.dropout;
  if (dropout.seed == nullptr) {
    return {dropout.stored ? load_mask_bits(dropout.stored, group, chunk) : Kept::kAll,
            dropout.keep_scale};
  }
  // Where threads interleave, eight of them each draw for 8 neighbouring columns, and then
  // transpose the bits.
  const int col = group.col(0) + (Group::kInterleaved ? threadIdx.x % kPack * (kPack - 1) : 0);
  const int64_t first_key = chunk.first + (kMayBeBlock<S> ? params.logits.positions.first_key : 0);
  uint32_t bits = draw_packs<Group::kPacks>(dropout, position.dropout_row, first_key + col,
                                            group.col(1) - group.col(0));
  if (Group::kInterleaved) bits = trade_bits<1, 1>(trade_bits<2, 2>(trade_bits<4, 4>(bits)));
  return {bits, dropout.keep_scale};
}

// The logits of a chunk of a row group's row. S is the scores' type and T the probabilities'.
template <class S, class T, class Group>
class ChunkLogits {
  using W = opmath_t<T>;

 public:
  static constexpr int kPacks = Group::kPacks;
  using Chunk = Values<W>[kPacks];

  __device__ ChunkLogits(const Logits& logits, const Group& group, Span chunk,
                         const RowPosition& position)
      : logits_(logits),
        group_(group),
        before_window_(cols_before(position.first_visible, chunk.first, chunk.cols)),
        visible_(cols_before(position.end_visible, chunk.first, chunk.cols)),
        visible_packs_{chunk.first, min(chunk.cols, (visible_ + kPack - 1) & -kPack)} {}

  // Reads an operand up to the last pack that holds a visible column.
  template <class U>
  __device__ __forceinline__ void load_visible(const ConstRows& rows,
                                               Pack<U> (&packs)[kPacks]) const {
    group_.load(rows, visible_packs_, packs);
  }

  // Whatever is hidden or past the end comes out as -inf, whichever score it had.
  __device__ __forceinline__ void load(Chunk& logits) const {
    Pack<S> scores[kPacks];
    load_visible(logits_.scores, scores);
    uint32_t hidden = hidden_by_window_or_bytes();  // overlaps the loads of the scores

    // Not an FMA, so that both passes round alike when a huge mask is added.
    const auto scale = static_cast<W>(logits_.modifiers.scale);
    group_.for_each_pack([&](int pack, int) {
      logits[pack] = generate([&](int i) { return unfused_product(scores[pack][i], scale); });
    });
#pragma unroll 1
    for (int mask = 0; mask < logits_.mask_count; ++mask) {
      const ConstRows& values = logits_.modifiers.masks[mask].values;
      if (values.dtype == Dtype::Byte) continue;
      hidden |= sizeof(T) == 2 && values.dtype != Dtype::Float32 ? add<T>(values, logits)
                                                                 : add<W>(values, logits);
    }
    group_.for_each_pack([&](int pack, int) {
      logits[pack] = generate(
          [&](int i) -> W { return hidden & bit(pack, i) ? -kInfinity : logits[pack][i]; });
    });
  }

  // Turns logits into exp(logit - shift).
  __device__ __forceinline__ void exponentiate(W shift, Chunk& logits) const {
    group_.for_each_pack([&](int pack, int) {
      logits[pack] = generate([&](int i) { return fast_exp(logits[pack][i] - shift); });
    });
  }

 private:
  // An element's bit in the word that says which of a thread's elements are hidden.
  __device__ static uint32_t bit(int pack, int i) {
    static_assert(kPacks * kPack <= 32);
    return 1U << (pack * kPack + i);
  }

  // The bits of the elements that the window or a mask of bytes hides.
  __device__ __forceinline__ uint32_t hidden_by_window_or_bytes() const {
    uint32_t hidden = 0;
    group_.for_each_pack([&](int pack, int col) {
      hidden |= (0xFFU << Group::elements_before(visible_, col) & 0xFF) * bit(pack, 0);
      if constexpr (kMayBeBlock<S>)
        hidden |= ((1U << Group::elements_before(before_window_, col)) - 1) * bit(pack, 0);
    });
#pragma unroll 1
    for (int index = 0; index < logits_.mask_count; ++index) {
      const ScoreMask& mask = logits_.modifiers.masks[index];
      if (mask.values.dtype != Dtype::Byte) continue;
      hidden |= load_mask_bits(mask.values, group_, visible_packs_) ^ (mask.hides ? 0 : ~0U);
    }
    return hidden;
  }

  // Adds a mask of floats. Returns the bits of the elements that it hides.
  template <class U>
  __device__ __forceinline__ uint32_t add(const ConstRows& mask, Chunk& logits) const {
    const auto source = group_.template part_of<U>(mask, visible_packs_);
    uint32_t hidden = 0;
    group_.for_each_pack([&](int pack, int col) {
      const Pack<U> values = source.load(col);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        logits[pack][i] += values[i];
        if (values[i] == -kInfinity) hidden |= bit(pack, i);
      }
    });
    return hidden;
  }

  const Logits& logits_;
  const Group& group_;
  int before_window_, visible_;  // the chunk's columns up to the window's start, and to its end
  Span visible_packs_;
};

// An online softmax over a row's chunks: the sum is rescaled when a chunk raises the maximum.
// Leaves exp(logit - shift) of the last chunk in `weights`.
template <class S, class T, class Group, class W = opmath_t<T>>
__device__ __forceinline__ SoftmaxStats<W> find_stats(const Logits& row_logits, const Group& group,
                                                      const RowPosition& position,
                                                      Values<W> (&weights)[Group::kPacks]) {
  W largest = -kInfinity, shift = 0, sum = 0;
  group.for_each_chunk([&](Span chunk) {
    const ChunkLogits<S, T, Group> logits(row_logits, group, chunk, position);
    logits.load(weights);
    const W largest_before = largest;
    group.for_each_pack([&](int pack, int) {
      for (const W logit : weights[pack].elements) largest = fmax(largest, logit);
    });
    largest = group.max(largest);
    shift = largest == -kInfinity ? 0 : largest;
    logits.exponentiate(shift, weights);

    W chunk_sum = 0;
    group.for_each_pack([&](int pack, int) {
      for (const W weight : weights[pack].elements) chunk_sum += weight;
    });
    if (group.is_long() && largest != largest_before) sum *= fast_exp(largest_before - shift);
    sum += chunk_sum;
  });
  sum = group.sum(sum);
  return {shift, sum == 0 ? 0 : 1 / sum};
}

// Forward has the fewest bytes in flight for each thread, so it needs the most threads resident.
#if __CUDA_ARCH__ < 1000
constexpr int kOneChunkRegisters = 80;
#else
constexpr int kOneChunkRegisters = 96;  // fewer would spill there
#endif

template <class S, class T, class Group>
__global__ __maxnreg__(Group::kIsOneChunk ? kOneChunkRegisters : 128) void softmax_dropout_forward(
    const __grid_constant__ SoftmaxDropoutForward params) {
  using W = opmath_t<T>;
  constexpr int kPacks = Group::kPacks;
  const Group group(params, blockIdx.x);
  const RowPosition position = position_of<S>(params, group.row);
  Values<W> weights[kPacks];

  const auto stats = find_stats<S, T>(params.logits, group, position, weights);
  const W shift = stats.shift, inverse_sum = stats.inverse_sum;
  if (params.stats != nullptr && group.is_leader()) {
    static_cast<SoftmaxStats<W>*>(params.stats)[group.row] = stats;
  }

  // Normalise, drop and write.
  group.for_each_chunk([&](Span chunk) {
    if (group.is_long()) {
      const ChunkLogits<S, T, Group> logits(params.logits, group, chunk, position);
      logits.load(weights);
      logits.exponentiate(shift, weights);
    }
    const auto dropout = draw<S>(params, group, position, chunk);
    const auto out = group.template part_of<T>(params.out, chunk);
    group.for_each_pack([&](int pack, int col) {
      const auto factors = dropout.factors(pack, inverse_sum);
      out.store(col, generate([&](int i) { return weights[pack][i] * factors[i]; }));
    });

    // Only Apex's entry points ask for these.
    if (params.probabilities) {
      const auto target = group.template part_of<T>(params.probabilities, chunk);
      group.for_each_pack([&](int pack, int col) {
        target.store(col, generate([&](int i) { return weights[pack][i] * inverse_sum; }));
      });
    }
    if (params.keep) {
      const auto target = group.template part_of<uint8_t>(params.keep, chunk);
      group.for_each_pack([&](int pack, int col) { target.store(col, dropout.flags(pack)); });
    }
  });
}

template <class S, class T, class Group>
__global__ __launch_bounds__(kMaxRowGroupThreads) void softmax_dropout_backward(
    const __grid_constant__ SoftmaxDropoutBackward params) {
  using W = opmath_t<T>;
  constexpr int kPacks = Group::kPacks;
  const Group group(params, blockIdx.x);
  const RowPosition position = position_of<S>(params, group.row);

  // P is p * inverse_sum, and `weighted` is P times the gradient that comes through the dropout.
  Values<W> p[kPacks], weighted[kPacks];
  SoftmaxStats<W> stats{0, 1};
  if (params.stats != nullptr) {
    stats = static_cast<const SoftmaxStats<W>*>(params.stats)[group.row];
  } else if constexpr (std::is_same_v<S, W>) {
    if (!params.probabilities) stats = find_stats<S, T>(params.logits, group, position, p);
  }
  const W inverse_sum = stats.inverse_sum;
  const auto load = [&](Span chunk, bool writes_out) {
    const ChunkLogits<S, T, Group> logits(params.logits, group, chunk, position);
    Pack<S> grad_out[kPacks];
    logits.load_visible(params.grad_out, grad_out);
    if (params.probabilities) {
      Pack<T> stored[kPacks];
      group.load(params.probabilities, chunk, stored);
      group.for_each_pack([&](int pack, int) { p[pack] = stored[pack].values(); });
    } else {
      logits.load(p);
      logits.exponentiate(stats.shift, p);
    }
    const auto dropout = draw<S>(params, group, position, chunk);
    group.for_each_pack([&](int pack, int col) {
      const auto factors = dropout.factors(pack, inverse_sum);
      const auto dropped = generate([&](int i) { return p[pack][i] * factors[i]; });
      if (writes_out) group.template part_of<T>(params.out, chunk).store(col, dropped);
      // A hidden column has no gradient, even if the one that comes in is not finite.
      weighted[pack] =
          generate([&](int i) { return p[pack][i] == 0 ? 0 : dropped[i] * grad_out[pack][i]; });
    });
  };

  W dot = 0;
  group.for_each_chunk([&](Span chunk) {
    load(chunk, static_cast<bool>(params.out));
    W chunk_dot = 0;
    group.for_each_pack([&](int pack, int) {
      for (const W term : weighted[pack].elements) chunk_dot += term;
    });
    dot += chunk_dot;
  });
  dot = group.sum(dot) * inverse_sum;

  const auto scale = static_cast<W>(params.logits.modifiers.scale);
  group.for_each_chunk([&](Span chunk) {
    if (group.is_long()) load(chunk, false);
    const auto grad = [&](int pack, int i) { return weighted[pack][i] - p[pack][i] * dot; };
    const auto grad_scores = group.template part_of<T>(params.grad_scores, chunk);
    group.for_each_pack([&](int pack, int col) {
      grad_scores.store(col, generate([&](int i) { return grad(pack, i) * scale; }));
    });
    if (!params.grad_logits) return;
    const auto grad_logits = group.template part_of<W>(params.grad_logits, chunk);
    group.for_each_pack([&](int pack, int col) {
      grad_logits.store(col, generate([&](int i) { return grad(pack, i); }));
    });
  });
}

// Calls start.operator()<S, T, Group>(). `others` are the operands besides the logits.
template <class Params, class Start, class... Operands>
Status choose_kernel(const Params& params, Dtype scores, Dtype probabilities, Start start,
                     const Operands&... others) {
  const Logits& logits = params.logits;
  return dispatch(probabilities, [&]<class T> {
    // With RowKind::Any, a thread has the registers for only half as many 16-bit scores.
    using AnyGroup = RowGroup<kPacksPerThread<opmath_t<T>>, RowKind::Any>;
    if constexpr (sizeof(T) == 2) {
      const auto starts = [&]<RowKind kKind> {
        using ShortGroup = RowGroup<kPacksPerThread<T>, kKind>;
        const bool takes =
            ShortGroup::takes(params.cols, logits.scores, logits.modifiers.masks[0].values,
                              logits.modifiers.masks[1].values, params.dropout.stored, others...);
        if (takes) start.template operator()<T, T, ShortGroup>();
        return takes;
      };
      if (scores == probabilities) {
        if (starts.template operator()<RowKind::Aligned>()) return;
        if (starts.template operator()<RowKind::Interleaved>()) return;
        return start.template operator()<T, T, AnyGroup>();
      }
    }
    start.template operator()<opmath_t<T>, T, AnyGroup>();
  });
}

template <>
Status launch(const SoftmaxDropoutForward& params, Stream stream) {
  const auto start = [&]<class S, class T, class Group> {
    Group::launch(softmax_dropout_forward<S, T, Group>, params, stream);
  };
  return choose_kernel(params, params.logits.scores.dtype, params.out.dtype, start, params.out,
                       params.probabilities, params.keep);
}

template <>
Status launch(const SoftmaxDropoutBackward& params, Stream stream) {
  const auto start = [&]<class S, class T, class Group> {
    Group::launch(softmax_dropout_backward<S, T, Group>, params, stream);
  };
  return choose_kernel(params, params.grad_out.dtype, params.grad_scores.dtype, start,
                       params.grad_out, params.probabilities, params.grad_scores,
                       params.grad_logits, params.out);
}

}  // namespace torch_ext::cuda
