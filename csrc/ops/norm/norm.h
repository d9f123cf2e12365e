// Launching the norm kernels on checked tensors.
#pragma once

#include "ops/common/call.h"
#include "params/quantise.h"

namespace torch_ext {

// The operands that forward and backward share. It is a layer norm if `mean` is defined.
struct Norm {
  Tensor x;
  int64_t dims;  // the trailing dimensions that are normalised together
  Tensor gamma;  // optional
  Tensor mean, rstd;
};

// Writes y and the norm's statistics.
void norm_forward(Call& call, const Norm& norm, const Tensor& beta, double eps, const Tensor& y);

struct NormGradients {
  Tensor dx;             // x's type, or codes
  Tensor dgamma, dbeta;  // opmath; optional
  Tensor residual_grad;  // optional; read, and added to dx
  Quantisation quantisation;
};

void norm_backward(Call& call, const Norm& norm, const Tensor& dy, const NormGradients& gradients);

}  // namespace torch_ext
