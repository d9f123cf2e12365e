// RMSNorm, and layer norm, which also subtracts the mean and adds beta.
//
// With u = (x - mean) * rstd and v = dy * gamma:
//   y  = u * gamma + beta
//   dx = (v - u * mean(u * v) - mean(v)) * rstd      (RMSNorm has no mean(v))
#pragma once

#include "params/quantise.h"

namespace torch_ext {

struct NormForward {
  int64_t rows, cols;
  ConstRows x;
  ConstRows gamma, beta;  // optional; one row, of x's type or opmath
  double eps;
  Rows y;
  void* mean = nullptr;  // [rows], opmath; makes this a layer norm
  void* rstd;            // [rows], opmath
};

struct NormBackward {
  int64_t rows, cols;
  ConstRows dy, x;
  ConstRows gamma;             // optional; one row, of x's type or opmath
  const void* mean = nullptr;  // [rows], opmath; makes this a layer norm
  const void* rstd;            // [rows], opmath
  ConstRows residual_grad;     // optional, layer norm only; added to dx
  Rows dx;                     // x's type; or bytes, RMSNorm only
  Quantisation quantisation;   // if dx holds bytes

  // dgamma and dbeta are reduced in two stages, which is deterministic and needs no atomics: the
  // kernel writes partial sums for each of `splits` sets of rows, and the caller adds them.
  int64_t splits;
  Rows dgamma_partials;  // [splits, cols], opmath
  Rows dbeta_partials;   // likewise, layer norm only
};

}  // namespace torch_ext
