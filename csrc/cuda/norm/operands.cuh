// Loading and storing a norm's operands, and dropout between them.
//
// A kernel that is compiled for T takes operands of T. The exception is a *mixed* kernel, the
// residual one for fp32: each of its operands may also be fp16 or bf16, by a branch that all
// threads take alike. So no combination of types needs an instance of its own.
#pragma once

#include "cuda/common/dropout.cuh"
#include "cuda/common/row.cuh"

namespace torch_ext::cuda {

// Which of the two kinds of kernel in params/norm.h.
enum class Norm { PlainRms, Residual };

template <class T, Norm kNorm>
constexpr bool kIsMixed = kNorm == Norm::Residual&& std::is_same_v<T, float>;

// A pack of either 16-bit type. Memory accesses need only its size.
using HalfPack = Pack<__half>;

__device__ __forceinline__ Values<float> widen(const HalfPack& pack, Dtype dtype) {
  return dtype == Dtype::Float16 ? pack.values() : bit_cast<Pack<__nv_bfloat16>>(pack).values();
}

__device__ __forceinline__ HalfPack narrow(const Values<float>& values, Dtype dtype) {
  return dtype == Dtype::Float16 ? narrow<__half>(values)
                                 : bit_cast<HalfPack>(narrow<__nv_bfloat16>(values));
}

// Loads this thread's packs of a chunk. An absent operand reads as zeros.
template <Norm kNorm, class T, class Group>
__device__ __forceinline__ void load_packs(const Group& group, const ConstRows& rows, Span chunk,
                                           Pack<T> (&packs)[Group::kPacks]) {
  if constexpr (kIsMixed<T, kNorm>) {
    if (rows.dtype != Dtype::Float32) {
      HalfPack halves[Group::kPacks];
      group.load(rows, chunk, halves);
      group.for_each_pack(
          [&](int pack, int) { packs[pack] = narrow<T>(widen(halves[pack], rows.dtype)); });
      return;
    }
  }
  group.load(rows, chunk, packs);
}

// Stores make(pack, col), which gives Values or a Pack<T>, as each of this thread's packs.
template <class T, Norm kNorm, class Group, class Make>
__device__ __forceinline__ void store_packs(const Group& group, const Rows& rows, Span chunk,
                                            Make make) {
  if constexpr (kIsMixed<T, kNorm>) {
    if (rows.dtype != Dtype::Float32) {
      const auto target = group.template part_of<__half>(rows, chunk);
      group.for_each_pack([&](int pack, int col) {
        target.store(col, narrow(bit_cast<Values<float>>(make(pack, col)), rows.dtype));
      });
      return;
    }
  }
  const auto target = group.template part_of<T>(rows, chunk);
  group.for_each_pack([&](int pack, int col) { target.store(col, make(pack, col)); });
}

// The pack that load_packs would give after `values` had been stored in an operand of `dtype`.
template <class T, Norm kNorm>
__device__ __forceinline__ Pack<T> round_to(Dtype dtype, const Values<opmath_t<T>>& values) {
  if constexpr (kIsMixed<T, kNorm>) {
    if (dtype != Dtype::Float32) return narrow<T>(widen(narrow(values, dtype), dtype));
  }
  return narrow<T>(values);
}

// Loads gamma or beta: one row, which stays in cache. It may be fp32 beside a 16-bit T. Host code
// passes it dense and aligned. Absent weights read as `if_absent`.
template <class T, Norm kNorm, bool kAligned>
__device__ __forceinline__ Values<opmath_t<T>> load_weights(const ConstRows& weights, Span span,
                                                            int col, opmath_t<T> if_absent) {
  using W = opmath_t<T>;
  if (!weights) return generate([&](int) { return if_absent; });
  if (weights.dtype != Dtype::Float32) {
    if constexpr (sizeof(T) == 2) {
      return Row<T, kAligned>(weights.data, span).load(col).values();
    } else if constexpr (kIsMixed<T, kNorm>) {
      return widen(Row<__half, kAligned>(weights.data, span).load(col), weights.dtype);
    }
  }
  return Row<W, kAligned>(weights.data, span).load(col).values();
}

// This thread's dropout mask for a chunk. The whole warp must call this.
template <class Group>
__device__ __forceinline__ Kept draw_chunk(const Dropout& dropout, const Group& group, Span chunk) {
  if (dropout.seed == nullptr) return {Kept::kAll, 1};
  const int col = group.col(0), step = group.col(1) - col;
  return {draw_packs<Group::kPacks>(dropout, group.row, chunk.first + col, step),
          dropout.keep_scale};
}

}  // namespace torch_ext::cuda
