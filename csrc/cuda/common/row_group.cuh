// The division of work for kernels that sum along a row.
//
// A row group of blockDim.x threads shares a row, from two threads to a whole block, and a block
// holds blockDim.y row groups. The row group keeps a chunk of its row in registers. Most rows are
// one chunk and are read once; a longer row is read again for each sweep over it.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/common/dispatch.cuh"
#include "cuda/common/math.cuh"
#include "cuda/common/row.cuh"

// The most threads in a block of several row groups.
#ifndef TORCH_EXT_TUNE_ROWS_BLOCK_THREADS
#define TORCH_EXT_TUNE_ROWS_BLOCK_THREADS 128  // sweep: 64 256
#endif

namespace torch_ext::cuda {

constexpr int kMaxRowGroupThreads = 512;
constexpr int kSharedBlockThreads = TORCH_EXT_TUNE_ROWS_BLOCK_THREADS;

// 64 bytes of each operand per thread: enough loads in flight, and 32 KB to a chunk.
template <class T>
constexpr int kPacksPerThread = 64 / Pack<T>::kBytes;

inline dim3 row_group_block(int64_t cols, int packs_per_thread) {
  const auto wanted = static_cast<unsigned>(
      std::clamp<int64_t>(ceil_div(cols, kPack * packs_per_thread), 2, kMaxRowGroupThreads));
  const unsigned threads = wanted < kWarp ? std::bit_ceil(wanted) : ceil_div(wanted, kWarp) * kWarp;
  return {threads, std::max(1U, kSharedBlockThreads / threads)};
}

// The rows that a row group is given. All but `Any` fit in one chunk, so their kernels have no
// loops and no calls, and far fewer instructions and registers.
enum class RowKind {
  Any,
  Aligned,      // and of whole packs
  Interleaved,  // dense, and long enough for eight threads; see InterleavedRow
};

template <int kPacksEach, RowKind kKind>
class RowGroup {
 public:
  static constexpr int kPacks = kPacksEach;
  static constexpr bool kIsOneChunk = kKind != RowKind::Any;
  static constexpr bool kAligned = kKind == RowKind::Aligned;
  static constexpr bool kInterleaved = kKind == RowKind::Interleaved;

  template <class... Operands>
  static bool takes(int64_t cols, const Operands&... operands) {
    static_assert(kIsOneChunk);
    if (cols > kMaxRowGroupThreads * kPacks * kPack) return false;
    return kAligned ? cols % kPack == 0 && are_aligned(operands...)
                    : row_group_block(cols, kPacks).x >= kPack && are_dense(operands...);
  }

  // One row group to a row. A block covers at least 32 elements, so the grid's x dimension is
  // enough.
  template <class Params>
  static void launch(void (*kernel)(Params), const Params& params, Stream stream) {
    const dim3 block = row_group_block(params.cols, kPacks);
    kernel<<<ceil_div(params.rows, block.y), block, 0, stream>>>(params);
  }

  int64_t row;
  bool has_row;  // a row group past the last row must still take part in every reduction

  // `row_block` counts blocks' worth of rows.
  template <class Params>
  __device__ RowGroup(const Params& params, int64_t row_block)
      : row(row_block * blockDim.y + threadIdx.y), has_row(row < params.rows), cols_(params.cols) {
    if (!has_row) row = 0;
    only_chunk_cols_ = has_row ? cols_ : 0;
  }

  // Short kernels ask the columns, which frees the two registers behind has_row.
  __device__ bool is_leader() const {
    return threadIdx.x == 0 && (kIsOneChunk ? only_chunk_cols_ > 0 : has_row);
  }

  __device__ bool is_long() const { return !kIsOneChunk && cols_ > chunk_cols(); }

  template <class T, class Void>
  __device__ auto part_of(const BasicRows<Void>& rows, Span chunk) const {
    return std::conditional_t<kInterleaved, InterleavedRow<T>, Row<T, kAligned>>(rows, row, chunk);
  }

  // Calls body(chunk). The chunks of a row group with no row have no columns.
  template <class Body>
  __device__ __forceinline__ void for_each_chunk(Body body) const {
    int64_t first = 0;
#pragma unroll 1
    do {
      body(chunk_at(first));
      first += chunk_cols();
    } while (!kIsOneChunk && first < cols_);
  }

  // Where one of this thread's packs starts in a chunk. Neighbouring threads get neighbouring
  // packs, or else each eight threads interleave theirs in a stretch of their own.
  __device__ static int col(int pack) {
    if (!kInterleaved) return (pack * blockDim.x + threadIdx.x) * kPack;
    return (threadIdx.x / kPack * kPacks + pack) * kPack * kPack + threadIdx.x % kPack;
  }

  // How many elements of the pack at `col` lie before the column `end`.
  __device__ static int elements_before(int end, int col) {
    return kInterleaved ? cols_before((end - col + kPack - 1) / kPack, 0) : cols_before(end, col);
  }

  // Calls body(pack, col) for each of them.
  template <class Body>
  __device__ __forceinline__ void for_each_pack(Body body) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) body(pack, col(pack));
  }

  template <class T>
  __device__ __forceinline__ void load(const ConstRows& rows, Span chunk,
                                       Pack<T> (&packs)[kPacks]) const {
    const auto source = part_of<T>(rows, chunk);
    for_each_pack([&](int pack, int col) { packs[pack] = source.load(col); });
  }

  template <class T>
  __device__ __forceinline__ void prefetch(const ConstRows& rows) const {
    const auto source = part_of<T>(rows, chunk_at(0));
    for_each_pack([&](int, int col) { source.prefetch(col); });
  }

  template <class W>
  __device__ W sum(W value) const {
    return reduce(value, W{0}, [](W a, W b) { return a + b; });
  }

  // Skips NaN.
  template <class W>
  __device__ W max(W value) const {
    return reduce(value, W{-kInfinity}, [](W a, W b) { return fmax(a, b); });
  }

 private:
  __device__ static int chunk_cols() {
    return blockDim.x * kPacks * kPack;
  }

  __device__ Span chunk_at(int64_t first) const {
    if (kIsOneChunk) return {0, only_chunk_cols_};
    return {first, has_row ? cols_before(cols_, first, chunk_cols()) : 0};
  }

  // Every thread of the row group gets the same bits.
  template <class W, class Combine>
  __device__ static W reduce(W value, W identity, Combine combine) {
    const auto across_lanes = [&](int lanes) {
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        if (distance < lanes) value = combine(value, __shfl_xor_sync(~0U, value, distance));
      }
      return value;
    };
    if (blockDim.x < kWarp) return across_lanes(blockDim.x);
    across_lanes(kWarp);
    if (blockDim.x == kWarp) return value;

    constexpr int kMaxWarps = kMaxRowGroupThreads / kWarp;
    __shared__ W of_warp[kMaxWarps];
    const int warps = blockDim.x / kWarp;
    W* of_group = of_warp + threadIdx.y * warps;
    __syncthreads();  // the last reduction has been read
    if (threadIdx.x % kWarp == 0) of_group[threadIdx.x / kWarp] = value;
    __syncthreads();
    const int warp = threadIdx.x % kMaxWarps;
    value = warp < warps ? of_group[warp] : identity;
    return across_lanes(kMaxWarps);
  }

  int64_t cols_;
  int only_chunk_cols_;
};

// Calls start.operator()<Group>(). Wider types leave time enough for the checks of any row group.
template <class T, int kPacks, class Start, class... Operands>
void choose_row_group(Start start, int64_t cols, const Operands&... operands) {
  if constexpr (sizeof(T) == 2) {
    using AlignedGroup = RowGroup<kPacks, RowKind::Aligned>;
    if (AlignedGroup::takes(cols, operands...)) return start.template operator()<AlignedGroup>();
  }
  start.template operator()<RowGroup<kPacks, RowKind::Any>>();
}

}  // namespace torch_ext::cuda
