// RMSNorm, and layer norm, which also subtracts the mean and adds beta. Either may follow a
// residual connection, x = residual + dropout(input), which the same kernel then computes.
//
// With u = (x - mean) * rstd and v = dy * gamma:
//   y      = u * gamma + beta
//   dx     = (v - u * mean(u * v) - mean(v)) * rstd + residual_grad      (RMSNorm has no mean(v))
//   dinput = dropout(dx), with forward's mask
//
// A *plain* RMSNorm has no residual connection, and has kernels of its own. All other calls go to
// the *residual* kernels. There the operands may be any mix of fp32 and the 16-bit types, and such
// a mix runs in the kernel that is compiled for fp32.
#pragma once

#include "params/dropout.h"
#include "params/quantise.h"

namespace torch_ext {

// The type of those operands that are present, or fp32 if they differ.
template <class... Void>
Dtype common_dtype(const ConstRows& first, const BasicRows<Void>&... others) {
  return ((!others || others.dtype == first.dtype) && ...) ? first.dtype : Dtype::Float32;
}

// total = residual + dropout(input). The dropout may not have a stored mask.
struct ResidualAdd {
  ConstRows input, residual;
  Dropout dropout;
  Rows total;       // may be the norm's y, where nothing needs the total afterwards
  Rows total_copy;  // optional; of total's type

  TORCH_EXT_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(input); }
};

struct NormForward {
  int64_t rows, cols;
  ConstRows x;
  ConstRows gamma, beta;  // optional; one row of dtype() or opmath; in a mix, 16-bit too
  double eps;
  Rows y;
  void* mean = nullptr;  // [rows], opmath; makes this a layer norm
  void* rstd;            // [rows], opmath
  ResidualAdd add;       // optional; its total is x, which the kernel then writes first

  bool is_plain_rms_norm() const { return mean == nullptr && !add; }
  // The type that the kernel is compiled for.
  Dtype dtype() const { return common_dtype(x, y, add.input, add.residual); }
};

struct NormBackward {
  int64_t rows, cols;
  ConstRows dy, x;
  ConstRows gamma;             // as in forward
  const void* mean = nullptr;  // [rows], opmath; makes this a layer norm
  const void* rstd;            // [rows], opmath
  ConstRows residual_grad;     // optional; the gradient that reaches x around the norm
  Rows dx;                     // optional; x's type, or bytes, in a plain RMSNorm only
  Quantisation quantisation;   // if dx holds bytes

  // dgamma and dbeta are reduced in two stages, which is deterministic and needs no atomics: the
  // kernel writes partial sums for each of `splits` sets of rows, and the caller adds them.
  int64_t splits;
  Rows dgamma_partials;  // [splits, cols], opmath; optional, unless dx holds bytes
  Rows dbeta_partials;   // likewise; a layer norm has both or neither

  Rows dinput;      // optional
  Dropout dropout;  // of dinput; it may not have a stored mask

  bool is_quantised() const { return dx && dx.dtype == Dtype::Byte; }
  bool is_plain_rms_norm() const {
    return mean == nullptr && !residual_grad && !dinput && dy.dtype == x.dtype;
  }
  Dtype dtype() const { return common_dtype(x, dy, residual_grad, dinput); }
};

}  // namespace torch_ext
