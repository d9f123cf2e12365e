// Launching the norm kernels on checked tensors.
#pragma once

#include "ops/common/call.h"
#include "ops/common/dropout.h"
#include "params/quantise.h"

namespace torch_ext {

// The operands that forward and backward share. It is a layer norm if `mean` is defined.
struct Norm {
  Tensor x;
  int64_t dims;  // the trailing dimensions that are normalised together
  Tensor gamma;  // optional
  Tensor mean, rstd;
};

void check_eps(const Call& call, double eps);

// The shape of a per-row statistic: that of x, with its last `dims` sizes set to 1.
at::SymDimVector per_row_sizes(const Tensor& x, int64_t dims);

// A residual connection before a norm of one dimension: x = residual + dropout(input).
struct Residual {
  Tensor input, residual;
  DropoutSource dropout;
  Tensor x_copy;  // optional; written as x is
};

// Writes y and the norm's statistics, and with `add` first x. The tensors may mix fp32 and the
// 16-bit types, unless this is an RMSNorm without `add`.
void norm_forward(Call& call, const Norm& norm, const Tensor& beta, double eps, const Tensor& y,
                  const Residual& add = {});

struct NormGradients {
  Tensor dx;             // x's type, or codes; optional, unless there is a dinput
  Tensor dgamma, dbeta;  // optional; of any float type
  Tensor residual_grad;  // optional; read, and added to dx
  Quantisation quantisation;
  Tensor dinput;  // optional; dropout(dx)
  DropoutSource dropout;
};

void norm_backward(Call& call, const Norm& norm, const Tensor& dy, const NormGradients& gradients);

}  // namespace torch_ext
