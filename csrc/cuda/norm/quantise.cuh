// The epilogue of the quantised RMSNorm backward: scaling a pack, and encoding it in 8 bits.
#pragma once

#include "cuda/common/math.cuh"
#include "cuda/common/pack.cuh"
#include "cuda/ptx/convert.cuh"

namespace torch_ext::cuda {

// value / scale or value * scale, correctly rounded, so that the encoder sees exact ties as ties.
template <class W>
class Scaler;

template <>
class Scaler<double> {
 public:
  __device__ Scaler(double scale, bool divide) : scale_(scale), divide_(divide) {}
  __device__ double operator()(double value) const {
    return divide_ ? value / scale_ : value * scale_;
  }

 private:
  double scale_;
  bool divide_;
};

// Divides by multiplying with the reciprocal, and corrects the quotient once by its remainder.
template <>
class Scaler<float> {
 public:
  __device__ Scaler(float scale, bool divide) {
    // Scaling dividend and divisor by a power of two keeps the reciprocal and the remainder normal.
    const float balance = fabsf(scale) < 0x1p-64F ? 0x1p64F : fabsf(scale) > 0x1p64F ? 0x1p-64F : 1;
    factor_ = divide ? balance : scale;
    divisor_ = divide ? scale * balance : 1;
    reciprocal_ = 1 / divisor_;
  }

  __device__ float operator()(float value) const {
    const float dividend = __fmul_rn(value, factor_);
    const float estimate = __fmul_rn(dividend, reciprocal_);
    const float corrected = fmaf(fmaf(-estimate, divisor_, dividend), reciprocal_, estimate);
    return corrected == corrected ? corrected : estimate;  // an infinite quotient corrects to NaN
  }

 private:
  float factor_, divisor_, reciprocal_;
};

static __device__ const hifloat8::EncodingTable kHiFloat8Table = hifloat8::make_encoding_table();

class Encoder {
 public:
  // Copies HiFloat8's table into shared memory, so the whole block must call this.
  __device__ explicit Encoder(CodeFormat format) : format_(format) {
    if (format != CodeFormat::HiFloat8) return;
    const int threads = blockDim.x * blockDim.y;
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < sizeof(table()) / 16; i += threads) {
      reinterpret_cast<uint4*>(&table())[i] = reinterpret_cast<const uint4*>(&kHiFloat8Table)[i];
    }
    __syncthreads();
  }

  __device__ __forceinline__ Pack<uint8_t> operator()(const Values<float>& values) const {
    switch (format_) {
      case CodeFormat::Int8: return by_pairs(values, ptx::to_int8x2);
      case CodeFormat::E4M3: return by_pairs(values, ptx::to_float8x2<CodeFormat::E4M3>);
      case CodeFormat::E5M2: return by_pairs(values, ptx::to_float8x2<CodeFormat::E5M2>);
      default:
        return by_pairs(values, [](float low, float high) {
          return table().encode(low) | table().encode(high) << 8;
        });
    }
  }

 private:
  __device__ static hifloat8::EncodingTable& table() {
    __shared__ hifloat8::EncodingTable table;
    return table;
  }

  template <class EncodePair>
  __device__ __forceinline__ static Pack<uint8_t> by_pairs(const Values<float>& v,
                                                           EncodePair encode) {
    return {{__byte_perm(encode(v[0], v[1]), encode(v[2], v[3]), 0x5410),
             __byte_perm(encode(v[4], v[5]), encode(v[6], v[7]), 0x5410)}};
  }

  CodeFormat format_;
};

}  // namespace torch_ext::cuda
