#pragma once

#include "params/dropout.h"

namespace torch_ext {

// Floats are added to the scores, and hide them if they are -inf. Bytes hide by their truth.
struct ScoreMask {
  ConstRows values;   // bytes, the probabilities' type or opmath; rows may repeat
  bool hides = true;  // the truth value of a byte that hides
};

// What the softmax is taken of: scale * scores, masked.
struct Logits {
  static constexpr int kMaxMasks = 2;

  ConstRows scores;  // the probabilities' type or opmath
  double scale = 1;
  int mask_count = 0;
  ScoreMask masks[kMaxMasks];

  // Under a causal mask, row r sees the columns up to r % causal_queries + causal_diagonal.
  int64_t causal_queries = 0;
  int64_t causal_diagonal = 0;

  TORCH_EXT_HOST_DEVICE int64_t visible_cols(int64_t row, int64_t cols) const {
    if (causal_queries == 0) return cols;
    const int64_t end = row % causal_queries + causal_diagonal + 1;
    return end < 0 ? 0 : end > cols ? cols : end;
  }
};

// P = exp(logit - shift) * inverse_sum. The two stay apart because a log-sum-exp would lose the sum
// beside a shift of finfo.min. Both are 0 in a row with nothing visible.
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

// With g = dropout(grad_out): grad_logits = P * (g - sum(P * g)), and grad_scores is scale times
// it.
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
