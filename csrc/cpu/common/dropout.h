// The dropout mask of a segment of a row, as multipliers: 1 / (1 - p) where kept, or else 0.
#pragma once

#include "cpu/common/rows.h"
#include "params/dropout.h"

namespace torch_ext::cpu {

template <class W>
class DropoutFactors {
 public:
  DropoutFactors(const Dropout& dropout, int64_t capacity);

  // The segment must start at a multiple of Dropout::kColsPerDraw. The result is valid until the
  // next call.
  const W* operator()(Segment segment);

  // Writes the last call's mask, 1 where kept, into the dense rows `keep`, unless they are absent.
  void store_flags(const Rows& keep, Segment segment) const;

 private:
  const Dropout& dropout_;
  Buffer<uint8_t> flags_;
  Buffer<W> factors_;
};

}  // namespace torch_ext::cpu
