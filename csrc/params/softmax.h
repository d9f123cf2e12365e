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

// What a row's place in the whole problem decides.
struct RowPosition {
  int64_t first_visible, end_visible;  // columns
  int64_t dropout_row;                 // counted from Dropout::first_row
};

// Where a launch's scores lie in the whole problem. Attention's general path launches a block of
// them at a time, in opmath. Scores of 16 bits are always whole, and their window has no left edge.
struct ScorePositions {
  // Row r is query r % queries of a head. `queries` is 0 if there is no window.
  int64_t queries = 0;
  Window<int64_t> window;       // counts from the launch's first query and column
  int64_t skipped_queries = 0;  // of each head, which other blocks hold
  int64_t first_key = 0;        // of column 0; a multiple of Dropout::kColsPerDraw
  // Optional, in place of the window: each row's own position, with keys in place of columns.
  const RowPosition* listed = nullptr;

  TORCH_EXT_HOST_DEVICE RowPosition of_whole(int64_t row, int64_t cols) const {
    return {0, queries == 0 ? cols : window.keys_of(row % queries, cols).last + 1, row};
  }

  TORCH_EXT_HOST_DEVICE RowPosition of_block(int64_t row, int64_t cols) const {
    const auto clipped = [cols](int64_t first, int64_t end, int64_t dropout_row) {
      end = end < 0 ? 0 : end > cols ? cols : end;
      return RowPosition{first < 0 ? 0 : first > end ? end : first, end, dropout_row};
    };
    if (listed != nullptr) {
      const RowPosition& own = listed[row];
      return clipped(own.first_visible - first_key, own.end_visible - first_key, own.dropout_row);
    }
    if (queries == 0) return {0, cols, row};
    const int64_t head = row / queries;
    const Interval<int64_t> keys = window.keys_of(row - head * queries, cols);
    return clipped(keys.first, keys.last + 1, row + head * skipped_queries);
  }
};

// What the softmax is taken of: the modified scores, within the window.
struct Logits {
  static constexpr int kMaxMasks = 2;

  ConstRows scores;  // the probabilities' type or opmath
  ScoreModifiers<double, ScoreMask[kMaxMasks]> modifiers;
  int mask_count = 0;
  ScorePositions positions;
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
