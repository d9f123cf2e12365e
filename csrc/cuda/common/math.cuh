// Elementary functions: fast approximations in fp32, and CUDA's math library in fp64.
#pragma once

#include <cmath>

#include "cuda/ptx/approximate.cuh"

namespace torch_ext::cuda {

constexpr float kInfinity = INFINITY;
constexpr float kLog2E = 1.4426950408889634F;

__device__ __forceinline__ float fast_exp(float x) {
  return ptx::exp2(x * kLog2E);
}

// Not inlined: fp64 exp is long, and unrolled kernels call it dozens of times.
inline __device__ __noinline__ double fast_exp(double x) {
  return exp(x);
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  return ptx::reciprocal(x);
}

__device__ __forceinline__ double fast_reciprocal(double x) {
  return 1 / x;
}

// a * b, which the compiler may not contract into an FMA.
__device__ __forceinline__ float unfused_product(float a, float b) {
  return __fmul_rn(a, b);
}

__device__ __forceinline__ double unfused_product(double a, double b) {
  return __dmul_rn(a, b);
}

__device__ __forceinline__ float precise_tanh(float x) {
  return tanhf(x);
}

inline __device__ __noinline__ double precise_tanh(double x) {
  return tanh(x);
}

// sigmoid(x) and 1 - sigmoid(x), with no overflow and no cancellation in either tail.
template <class W>
struct Sigmoid {
  W value, complement;

  __device__ explicit Sigmoid(W x) {
    const W exp_neg_abs = fast_exp(-fabs(x));
    const W larger = fast_reciprocal(1 + exp_neg_abs);
    const W smaller = exp_neg_abs * larger;
    value = x >= 0 ? larger : smaller;
    complement = x >= 0 ? smaller : larger;
  }
};

}  // namespace torch_ext::cuda
