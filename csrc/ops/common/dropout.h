// Dropout in host code: checking p, drawing seeds, and launching dropout-add.
#pragma once

#include "ops/common/call.h"
#include "params/dropout.h"

namespace torch_ext {

// Where a dropout mask comes from. With neither seeds nor a stored mask, nothing is dropped or
// scaled, whatever p is.
struct DropoutSource {
  double p = 0;
  Tensor seeds;            // int64, one for each use of dropout in the call
  int64_t seed_index = 0;  // which of `seeds` applies
  Tensor stored;           // a saved mask; non-zero bytes keep

  explicit operator bool() const { return seeds.defined() || stored.defined(); }
  DropoutSource use(int64_t index) const { return {.p = p, .seeds = seeds, .seed_index = index}; }
  Dropout describe(Call& call) const;
};

// Checks p, and that `seeds`, if there are any, are enough for `uses`.
DropoutSource check_dropout(const Call& call, const char* p_name, double p,
                            const Tensor& seeds = {}, int64_t uses = 1);

// Checks p, and draws `uses` seeds from the device's generator if anything is to be dropped.
DropoutSource draw_dropout(const Call& call, const char* p_name, double p, bool is_training,
                           int64_t uses = 1);

// out = dropout(input) + residual. The residual, and `keep` for the mask, are optional.
void dropout_add(Call& call, const DropoutSource& dropout, const Tensor& input,
                 const Tensor& residual, const Tensor& out, const Tensor& keep = {});

}  // namespace torch_ext
