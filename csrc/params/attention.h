// Fused attention on tensor cores: out = dropout(softmax(scale * Q K^T + masks)) V, in 16 bits.
#pragma once

#include "params/dropout.h"
#include "params/matrix_unit.h"

namespace torch_ext {

// [batch, heads, length, size]. The size and the strides are multiples of 8, and `data` is aligned.
struct Heads {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
  int size;

  template <class T>
  TORCH_EXT_HOST_DEVICE T* row(int batch, int head, int index) const {
    return static_cast<T*>(data) + batch * batch_stride + head * head_stride + index * row_stride;
  }
};

// [batch, heads, queries, keys], with stride 0 where it broadcasts. Absent without data.
struct AttentionMask {
  const void* data = nullptr;
  Dtype dtype = Dtype::Byte;  // or the op's type, or fp32
  bool hides = true;          // the truth value of a byte that hides
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;
};

// What a first kernel finds out about masks, for patches of 64 queries by 64 keys.
struct MaskSurvey {
  static constexpr int kPatch = 64;
  static constexpr uint8_t kSomeVisible = 1, kSomeBiased = 2;  // hiding is a bias too

  uint8_t* findings = nullptr;  // [batch, heads, query_patches, key_patches]; null if no mask
  int batch = 1, heads = 1;     // 1 where the masks broadcast
  int query_patches = 1, key_patches = 0;

  TORCH_EXT_HOST_DEVICE int patches() const { return batch * heads * query_patches * key_patches; }

  TORCH_EXT_HOST_DEVICE int first_patch(int batch_index, int head) const {
    const int pair = (batch > 1 ? batch_index * heads : 0) + (heads > 1 ? head : 0);
    return pair * query_patches * key_patches;
  }
};

struct AttentionProblem {
  static constexpr int kMaxHeadSize = 128, kMaxTileKeys = 128;
  static constexpr int kMaxLength = 1 << 29;  // so that sums of lengths fit an int
  static constexpr int kNotCausal = 1 << 30;

  Dtype dtype;
  MatrixUnit unit;
  int multiprocessors;
  int batch, heads, key_heads, queries, keys;
  Heads query, key, value, out;
  // Dense, with a byte for each element of `out`: see remainder.cuh. Optional in forward.
  uint8_t* remainder;
  float* stats;  // [batch, heads, queries] of SoftmaxStats
  float scale;   // positive
  int diagonal;  // query i sees the keys up to i + this
  Dropout dropout;

  // Masks that are the same for every query are added up once, into `key_bias`: kPatch floats for
  // each patch of their survey, of which there is an even number. Any other is read where it lies,
  // with adjacent keys and a query stride below kMaxLength. If its key stride is 0, each row holds
  // kMaxTileKeys equal elements.
  AttentionMask key_masks[2], full_mask;
  MaskSurvey key_survey, full_survey;
  float* key_bias;
  // Scratch, if masks make the items of work unequal. Persistent blocks then take the next one as
  // they get free.
  uint32_t* items_taken;

  TORCH_EXT_HOST_DEVICE int tile_size() const {
    return query.size > 64 || value.size > 64 ? 128 : 64;
  }
};

struct AttentionForward {
  AttentionProblem problem;
};

// What backward needs to know of 64 queries: P = exp2((logit - shift) log2(e) - offset).
struct QueryTerms {
  static constexpr int kQueries = 64;

  float shift[kQueries];  // 0 unless it is too large to be folded into the offset
  float offset[kQueries];
  float delta[kQueries];  // the row of out times that of its gradient, over keep_scale
};

struct HeadGradient {
  static constexpr int kSummedRows = 16;

  Heads rows;
  Heads sums;  // optional; fp32, with a row for every kSummedRows
};

struct AttentionBackward {
  AttentionProblem problem;
  Heads grad_out;
  HeadGradient grad_query, grad_key, grad_value;
  // Optional; fp32, with a column for each key, no alignment, and stride 0 where a mask broadcasts.
  // The logits' gradient is added to it, with atomics.
  Heads grad_mask;

  int query_tiles;    // of QueryTerms::kQueries
  QueryTerms* terms;  // scratch; [batch, heads, query_tiles]
  // Scratch in which the key tiles add up grad_query, with atomics. If there are `shares`, that
  // many blocks deal a head's keys among them and each adds in order to its own copy: reproducible.
  int shares;
  float* query_sums;  // [max(shares, 1), batch, heads, query_tiles, kQueries * tile_size]
};

}  // namespace torch_ext
