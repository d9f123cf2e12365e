// The grouped products on tensor cores. Group g is the tokens from ends[g - 1] to ends[g].
//
// Each is result[rows, cols] = left[rows, depth] right[depth, cols], cut into strips of rows by one
// launch and computed by a second.
#pragma once

#include "params/matrix_unit.h"
#include "params/rows.h"

namespace torch_ext {

// How the operands lie in memory. The last dimension of each is dense.
enum class GroupedForm {
  Multiply,            // left [tokens, depth], right [groups, depth, cols]; result [tokens, cols]
  MultiplyTransposed,  // the same, with right [groups, cols, depth]
  Reduce,              // left [tokens, rows], right [tokens, cols]; result [groups, rows, cols]
};

// Rows of one group's result, and the stretch of depth that they sum over.
struct Strip {
  static constexpr int kMaxRows = 128;

  int32_t group;  // one past the last for trailing tokens, whose depth is 0
  int32_t row, rows;
  int32_t depth_begin, depth;
};

struct GroupedCounters {
  uint32_t strips;
  uint32_t tiles_taken;
};

// What both launches know.
struct GroupedWork {
  // The number of tiles then fits 32 bits too, for any result that fits in memory.
  static constexpr int64_t kMaxSize = 1 << 30;

  GroupedForm form;
  bool adds;  // to an fp32 result, which Reduce alone can do
  int32_t groups;
  int32_t rows, cols, depth;  // the ragged one of rows and depth counts all tokens
  GroupedCounters* counters;  // the plan writes these, and the product uses them up
  Strip* strips;              // [max_strips()], in no fixed order

  TORCH_EXT_HOST_DEVICE int32_t tokens() const {
    return form == GroupedForm::Reduce ? depth : rows;
  }

  int64_t max_strips() const {
    const int64_t of_all_rows = ceil_div(rows, Strip::kMaxRows);
    return form == GroupedForm::Reduce ? groups * of_all_rows : groups + of_all_rows;
  }
};

// Checks the ends, and lists the strips.
struct GroupedPlan {
  GroupedWork work;
  const void* ends;  // [groups]
  int64_t ends_stride;
  bool ends_are_int64;  // or else int32
  bool allow_trailing;
};

// Strides count elements. A tensor that has no dimension for groups has a group stride of 0.
template <class Void>
struct GroupedMatrices {
  Void* data = nullptr;
  int64_t group_stride = 0, row_stride = 0, col_stride = 0;
};

struct GroupedProduct {
  GroupedWork work;
  Dtype dtype;                              // of the operands and the bias: a 16-bit type
  GroupedMatrices<const void> left, right;  // rows start aligned, and zeros pad them to 16 bytes
  const void* bias;                         // [groups, cols], dense; optional, and not for Reduce
  GroupedMatrices<void> result;
  bool result_is_fp32;     // only for Reduce
  bool result_is_aligned;  // its rows are dense, and start and end 16-byte aligned
  int multiprocessors;
};

template <MatrixUnit>
struct GroupedProductOn : GroupedProduct {};

}  // namespace torch_ext
