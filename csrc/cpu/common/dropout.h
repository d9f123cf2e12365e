// The dropout decisions of a segment, as the factors that its elements are multiplied by.
#pragma once

#include "cpu/common/rows.h"
#include "params/dropout.h"

namespace torch_ext::cpu {

template <class W>
class DropoutFactors {
 public:
  DropoutFactors(const Dropout& dropout, int64_t capacity);

  // The segment must start at a multiple of Dropout::kColsPerDraw. Valid until the next call.
  const W* operator()(Segment segment);

  // Writes the last call's decisions, 1 where kept, into dense rows, if there are any.
  void store_flags(const Rows& keep, Segment segment) const;

 private:
  const Dropout& dropout_;
  Buffer<uint8_t> flags_;
  Buffer<W> factors_;
};

}  // namespace torch_ext::cpu
