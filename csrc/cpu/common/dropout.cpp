// Dropout masks from Philox, and dropout-add: out = dropout(input) + residual, a segment at a time.
#include "cpu/common/dropout.h"

#include "cpu/common/launch.h"
#include "cpu/common/vector.h"

namespace torch_ext::cpu {
namespace {

// The mask is generated this many columns at a time, so its buffer needs this much slack.
constexpr int64_t kBatch = 8 * Dropout::kColsPerDraw;

#ifdef CPU_CAPABILITY_AVX2

// philox::generate in AVX2. A register holds two Philox states in memory order, so one
// multiplication makes all four products of a round, and one shuffle arranges their halves for the
// next round.
void draw_flags(const Dropout& dropout, Segment segment, uint8_t* flags) {
  constexpr int kRegisters = kBatch / sizeof(__m256i);
  const auto seed = static_cast<uint64_t>(*dropout.seed);
  const auto in_even_words = [](uint32_t first, uint32_t third) {
    return _mm256_setr_epi64x(first, third, first, third);
  };
  const __m256i multipliers = in_even_words(philox::kMultiplier0, philox::kMultiplier1);
  const __m256i key_step = in_even_words(philox::kKeyStep0, philox::kKeyStep1);

  for (int64_t done = 0; done < segment.count; done += kBatch) {
    const int64_t draw_index = (segment.first + done) / Dropout::kColsPerDraw;
    __m256i states[kRegisters];
    for (int64_t i = 0; i < kRegisters; ++i) {
      states[i] =
          _mm256_setr_epi64x(draw_index + 2 * i, segment.row, draw_index + 2 * i + 1, segment.row);
    }
    __m256i round_key = in_even_words(seed, seed >> 32);
    for (int round = 0; round < philox::kRounds; ++round) {
      for (__m256i& state : states) {
        const __m256i products = _mm256_shuffle_epi32(_mm256_mul_epu32(state, multipliers), 0x1B);
        state = products ^ (_mm256_srli_epi64(state, 32) ^ round_key);
      }
      round_key = _mm256_add_epi32(round_key, key_step);
    }
    for (int64_t i = 0; i < 2 * kRegisters; ++i) {
      const __m128i bytes = i % 2 == 0 ? _mm256_castsi256_si128(states[i / 2])
                                       : _mm256_extracti128_si256(states[i / 2], 1);
      const uint32_t threshold = dropout.threshold(seed, segment.row, draw_index + i);
      const __m128i raised = _mm_max_epu8(bytes, _mm_set1_epi8(static_cast<char>(threshold)));
      const __m128i kept = _mm_cmpeq_epi8(raised, bytes) & _mm_set1_epi8(threshold < 256 ? 1 : 0);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(flags + done + i * Dropout::kColsPerDraw), kept);
    }
  }
}

#else

void draw_flags(const Dropout& dropout, Segment segment, uint8_t* flags) {
  const auto seed = static_cast<uint64_t>(*dropout.seed);
  for (int64_t done = 0; done < segment.count; done += Dropout::kColsPerDraw) {
    const int64_t draw_index = (segment.first + done) / Dropout::kColsPerDraw;
    const philox::Bits bits = philox::generate(seed, segment.row, draw_index);
    const uint32_t threshold = dropout.threshold(seed, segment.row, draw_index);
    for (int i = 0; i < Dropout::kColsPerDraw; ++i) {
      flags[done + i] = (bits.words[i / 4] >> (i % 4 * 8) & 0xFF) >= threshold;
    }
  }
}

#endif

void read_flags(const ConstRows& stored, Segment segment, uint8_t* flags) {
  const int64_t stride = stored.col_stride;
  const uint8_t* source = stored.row<const uint8_t>(segment.row) + segment.first * stride;
  for (int64_t i = 0; i < segment.count; ++i) flags[i] = source[i * stride] != 0;
}

// Under autocast, bf16 meets fp32. Converting it in registers spares a pass through a buffer.
template <class Void>
bool is_dense_bfloat16(const BasicRows<Void>& rows) {
  return rows && !needs_buffer<c10::BFloat16>(rows);
}

}  // namespace

template <class W>
DropoutFactors<W>::DropoutFactors(const Dropout& dropout, int64_t capacity)
    : dropout_(dropout), flags_(buffer<uint8_t>(capacity + kBatch)), factors_(buffer<W>(capacity)) {
  if (dropout) return;
  std::fill_n(flags_.get(), capacity, 1);
  std::fill_n(factors_.get(), capacity, static_cast<W>(dropout.keep_scale));
}

template <class W>
const W* DropoutFactors<W>::operator()(Segment segment) {
  uint8_t* __restrict flags = flags_.get();
  W* __restrict factors = factors_.get();
  if (!dropout_) return factors;
  if (dropout_.stored) {
    read_flags(dropout_.stored, segment, flags);
  } else {
    draw_flags(dropout_, {dropout_.first_row + segment.row, segment.first, segment.count}, flags);
  }
  const auto scale = static_cast<W>(dropout_.keep_scale);
  for (int64_t i = 0; i < segment.count; ++i) factors[i] = flags[i] * scale;
  return factors;
}

template <class W>
void DropoutFactors<W>::store_flags(const Rows& keep, Segment segment) const {
  if (!keep) return;
  std::copy_n(flags_.get(), segment.count, keep.row<uint8_t>(segment.row) + segment.first);
}

template class DropoutFactors<float>;
template class DropoutFactors<double>;

template <class T>
DropoutAdder<T>::DropoutAdder(const DropoutAdd& params, int64_t capacity)
    : params_(params),
      read_input_(params.input, capacity),
      read_residual_(params.residual, capacity),
      draw_(params_.dropout, params.dropout || params.keep ? capacity : 0),
      write_(params.out, capacity),
      prefetcher_(params.cols, params_.input, params.residual ? params_.residual : params_.input,
                  params_.out) {}

template <class T>
[[gnu::flatten]] void DropoutAdder<T>::operator()(Segment segment) {
  using W = opmath_t<T>;
  const T* residual = read_residual_(segment);
  const W* factors = params_.dropout ? draw_(segment) : nullptr;
  draw_.store_flags(params_.keep, segment);
  const auto prefetch = prefetcher_.after(segment);
  const auto add = [&](const auto* input, auto* out) {
    for_each_vector<W>(segment.count, [=](auto at) {
      prefetch(at);
      const Vec<W> dropped = factors ? at.load(input) * at.load(factors) : at.load(input);
      at.store(out, residual ? dropped + at.load(residual) : dropped);
    });
  };
  const auto add_from = [&](const auto* input) {
    if constexpr (std::is_same_v<T, float>) {
      if (is_dense_bfloat16(params_.out)) {
        return add(input, params_.out.template row<c10::BFloat16>(segment.row) + segment.first);
      }
    }
    write_(segment, [&](T* out) { add(input, out); });
  };
  if constexpr (std::is_same_v<T, float>) {
    if (is_dense_bfloat16(params_.input)) {
      return add_from(params_.input.template row<const c10::BFloat16>(segment.row) + segment.first);
    }
  }
  add_from(read_input_(segment));
}

template class DropoutAdder<c10::BFloat16>;
template class DropoutAdder<float>;
template class DropoutAdder<double>;

template <>
void launch(const DropoutAdd& params) {
  static_assert(Segments::kCapacity % Dropout::kColsPerDraw == 0);
  Segments::parallel(params.rows, params.cols, [&](const Segments& segments) {
    dispatch_keeping_bfloat16(params.out.dtype, [&]<class T> {
      DropoutAdder<T> add(params, segments.capacity());
      for (const Segment segment : segments) add(segment);
    });
  });
}

}  // namespace torch_ext::cpu
