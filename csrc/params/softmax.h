// The row kernels of the masked softmax with dropout, on CUDA and on the CPU.
#pragma once

#include "params/dropout.h"
#include "params/score_modifiers.h"
#include "params/window.h"

namespace torch_ext {

// Floats are added to the scores, and hide them if they are -inf. Bytes hide by their truth.
struct ScoreMask {
  ConstRows values;   // bytes, the probabilities' type or opmath; rows may repeat
  bool hides = true;  // the truth value of a byte that hides
};

// What the softmax is taken of: the modified scores, within the window.
struct Logits {
  static constexpr int kMaxMasks = 2;

  ConstRows scores;  // the probabilities' type or opmath
  ScoreModifiers<double, ScoreMask[kMaxMasks]> modifiers;
  int mask_count = 0;

  // Row r is query r % queries, and the columns are its keys. `queries` is 0 if there is no window.
  int64_t queries = 0;
  Window<int64_t> window;

  // How many columns the window leaves of a row. They are its first.
  TORCH_EXT_HOST_DEVICE int64_t visible_cols(int64_t row, int64_t cols) const {
    static_assert(KeyRange<int64_t>::first == 0);
    return queries == 0 ? cols : window.keys_of(row % queries, cols).size();
  }
};

// The LSE of a row, in two parts: P = exp(logit - shift) * inverse_sum. As one number it would lose
// the sum beside a shift of finfo.min. Both are 0 in a row with nothing visible.
template <class W>
struct SoftmaxStats {
  W shift, inverse_sum;
};

// out = dropout(softmax(logits))
struct SoftmaxDropoutForward {
  int64_t rows, cols;
  Logits logits;
  Dropout dropout;
  Rows out;
  void* stats = nullptr;  // optional; [rows] of SoftmaxStats
  Rows probabilities;     // optional; before dropout
  Rows keep;              // optional; bytes, 1 where kept
};

// With g = dropout(grad_out), grad_logits = P * (g - sum(P * g)).
// grad_scores = scale * grad_logits.
struct SoftmaxDropoutBackward {
  int64_t rows, cols;
  ConstRows grad_out;  // the scores' type
  Logits logits;
  const void* stats = nullptr;  // with `logits`, gives P again; optional if the scores are opmath
  ConstRows probabilities;      // or P as it was stored
  Dropout dropout;
  Rows grad_scores;  // the probabilities' type
  Rows grad_logits;  // optional; opmath
  Rows out;          // optional; the forward result once more
};

}  // namespace torch_ext
