#include "ops/common/dropout.h"

#include <ATen/ops/randint.h>

#include <cmath>
#include <limits>

namespace torch_ext {

Dropout DropoutSource::describe(Call& call) const {
  if (!*this) return {};
  return {.seed = stored.defined() ? nullptr : seeds.const_data_ptr<int64_t>() + seed_index,
          .rate = static_cast<uint32_t>(std::lround(std::ldexp(p, Dropout::kRateBits))),
          .keep_scale = p < 1 ? 1 / (1 - p) : 0,
          .stored = call.read(stored)};
}

DropoutSource check_dropout(const Call& call, const char* p_name, double p, const Tensor& seeds,
                            int64_t uses) {
  call.check(p >= 0 && p <= 1, p_name, " must be between 0 and 1, but is ", p);
  if (!seeds.defined()) return {.p = p};
  call.check_type("seeds", seeds, at::kLong);
  call.check_sizes("seeds", seeds, {uses}, "one for each use of dropout");
  return {.p = p, .seeds = seeds.contiguous()};
}

DropoutSource draw_dropout(const Call& call, const char* p_name, double p, bool is_training,
                           int64_t uses) {
  DropoutSource dropout = check_dropout(call, p_name, p);
  if (is_training && p > 0 && uses > 0) {
    using Limits = std::numeric_limits<int64_t>;
    dropout.seeds = at::randint(Limits::min(), Limits::max(), {uses},
                                at::TensorOptions(call.device).dtype(at::kLong));
  }
  return dropout;
}

void dropout_add(Call& call, const DropoutSource& dropout, const Tensor& input,
                 const Tensor& residual, const Tensor& out, const Tensor& keep) {
  const auto [rows, cols] = Extent(input);
  call.launch(DropoutAdd{.rows = rows,
                         .cols = cols,
                         .input = call.read(input),
                         .residual = call.read(residual),
                         .dropout = dropout.describe(call),
                         .out = Call::write(out),
                         .keep = Call::write(keep)});
}

}  // namespace torch_ext
