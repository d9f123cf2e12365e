// A grouped product on mma.sync: result = left right (+ bias), or result += left right.
//
// A block takes tiles of 128 x 128 until none are left, and each of its four warps sums a quarter.
// While it multiplies one step of 64 it copies the next, which may be the next tile's first. The
// copies put zeros for whatever lies past a group's end. Two blocks share a multiprocessor where
// they fit, so that one multiplies while the other writes.
//
// A step reads 32 KB, mostly from L2. Each element of the result is written, or added to, once.
#include "cuda/grouped/epilogue.cuh"

#ifndef TORCH_EXT_TUNE_GROUPED_MATMUL_MMA_COLS
#define TORCH_EXT_TUNE_GROUPED_MATMUL_MMA_COLS 128  // sweep: 256
#endif
#ifndef TORCH_EXT_TUNE_GROUPED_MATMUL_MMA_STAGES
#define TORCH_EXT_TUNE_GROUPED_MATMUL_MMA_STAGES 2  // sweep: 3 4
#endif

namespace torch_ext::cuda {
namespace grouped {
namespace {

constexpr int kCols = TORCH_EXT_TUNE_GROUPED_MATMUL_MMA_COLS;
constexpr int kStages = TORCH_EXT_TUNE_GROUPED_MATMUL_MMA_STAGES;
constexpr int kWarpRows = 64, kWarpCols = 64, kBands = kWarpRows / kBandRows;
constexpr int kWarpsAcross = kCols / kWarpCols, kWarps = 2 * kWarpsAcross;
constexpr int kThreads = kWarps * kWarp, kBlocksPerMultiprocessor = 8 / kWarps;  // by registers

// The depth of one mma.sync.
[[maybe_unused]] constexpr int kSlice = 16;

// Padded, or a load that the compiler widens would reach the neighbour that is being written.
struct alignas(16) JobSlot {
  Job job;
};

template <class T, GroupedForm kForm>
struct Storage {
  Stage<T, kForm, kCols> stages[kStages];
  Slab slabs[kWarps];
  JobSlot next_jobs[kStages];  // in turn, as a slow warp may still be reading an earlier one
};

// What is still to be copied of one operand of a job.
template <class T, bool kTransposed>
struct Source {
  const T* first;
  int width, depth;

  // `width` of the result's rows or columns, from `index` on.
  __device__ Source(const GroupedMatrices<const void>& operand, const Job& job, int index,
                    int width)
      : first(static_cast<const T*>(operand.data) + job.group * operand.group_stride +
              (kTransposed ? job.depth_begin : index) * operand.row_stride +
              (kTransposed ? index : job.depth_begin)),
        width(width),
        depth(job.depth) {}

  template <class Target>
  __device__ __forceinline__ void copy_step(Target& tile, int64_t stride) {
    tile.template copy_async<kThreads>(first, stride, kTransposed ? depth : width,
                                       kTransposed ? width : depth);
    first += kTransposed ? kStep * stride : kStep;
    depth -= kStep;
  }
};

template <class T, GroupedForm kForm>
struct Sources {
  Source<T, kTransposesLeft<kForm>> left;
  Source<T, kTransposesRight<kForm>> right;

  __device__ Sources(const GroupedProduct& p, const Job& job)
      : left(p.left, job, job.row, job.rows), right(p.right, job, job.col, job.cols) {}

  __device__ __forceinline__ void copy_step(Stage<T, kForm, kCols>& stage,
                                            const GroupedProduct& p) {
    left.copy_step(stage.left, p.left.row_stride);
    right.copy_step(stage.right, p.right.row_stride);
    ptx::commit_copies();
  }
};

// One slice of a warp's operands, in registers.
template <class T, GroupedForm kForm>
struct Fragments {
  uint32_t left[kBands][4], right[kWarpCols / 16][4];

  // The warp's part starts at (row, col).
  __device__ __forceinline__ void load(const Stage<T, kForm, kCols>& stage, int slice, int row,
                                       int col) {
    constexpr bool kLeft = kTransposesLeft<kForm>, kRight = kTransposesRight<kForm>;
    const int k = slice * kSlice;
#pragma unroll
    for (int band = 0, m = row; band < kBands; ++band, m += kBandRows) {
      stage.left.template load_left<kLeft>(left[band], kLeft ? k : m, kLeft ? m : k);
    }
#pragma unroll
    for (int pair = 0, n = col; pair < kWarpCols / 16; ++pair, n += 16) {
      stage.right.template load_right<kRight>(right[pair], kRight ? k : n, kRight ? n : k);
    }
  }

  __device__ __forceinline__ void add_to(Accumulator<kWarpCols> (&bands)[kBands]) const {
#pragma unroll
    for (int group = 0; group < kWarpCols / 8; ++group) {
      const uint32_t* b = right[group / 2] + group % 2 * 2;
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::mma<T>(bands[band][group], left[band], b[0], b[1]);
      }
    }
  }
};

template <class T, GroupedForm kForm>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    grouped_mma_sync(const GroupedProduct p) {
#if TORCH_EXT_HAS_MMA
  auto& shared = shared_storage<Storage<T, kForm>>();
  constexpr bool kIsLargeGpu =
      __CUDA_ARCH__ == 800 || (__CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200);
  static_assert(sizeof(shared) <= (kIsLargeGpu ? 163 : 99) * 1024);
  static_assert(kStages > 2 || sizeof(shared) <= 163 * 1024 / kBlocksPerMultiprocessor - 1024);
  const uint32_t own = warp();
  const int row = own / kWarpsAcross % 2 * kWarpRows, col = own % kWarpsAcross * kWarpCols;

  Job job = first_job<kCols>(p.work);
  Sources<T, kForm> sources(p, job);
  sources.copy_step(shared.stages[0], p);
  Fragments<T, kForm> fragments[2];
  uint32_t turn = 0;

  // Starts copying the step after `step`, once only kAhead are on their way. Returns whether `step`
  // is its job's last. A job of no depth has one step, of zeros.
  constexpr int kAhead = kStages - 2;
  const auto copy_after = [&](uint32_t step) {
    const bool is_last = sources.left.depth <= 0;
    if (is_last && threadIdx.x == 0) shared.next_jobs[step % kStages].job = take_job<kCols>(p.work);
    ptx::wait_for_copies<kAhead>();
    __syncthreads();
    if (is_last) sources = {p, shared.next_jobs[step % kStages].job};
    sources.copy_step(shared.stages[(step + 1) % kStages], p);
    return is_last;
  };
  bool ends_job[kAhead + 1];  // from this turn's step on
  for (int step = 0; step < kAhead; ++step) ends_job[step + 1] = copy_after(step);

  // Waits for this turn's step and reads its first slice. Returns whether it is the job's last.
  const auto enter_step = [&] {
    for (int i = 0; i < kAhead; ++i) ends_job[i] = ends_job[i + 1];
    ends_job[kAhead] = copy_after(turn + kAhead);
    fragments[0].load(shared.stages[turn % kStages], 0, row, col);
    return ends_job[0];
  };

  for (; job; job = shared.next_jobs[turn++ % kStages].job) {
    Sums<T, kForm, kBands, kBandRows, kWarpCols> sums;
    sums.clear();

    // The products run a slice behind the reads, so that there is work to do across the barrier.
    for (bool is_last = enter_step();;) {
#pragma unroll
      for (int slice = 1; slice < kStep / kSlice; ++slice) {
        fragments[slice % 2].load(shared.stages[turn % kStages], slice, row, col);
        fragments[(slice - 1) % 2].add_to(sums.bands);
      }
      if (is_last) break;
      ++turn;
      is_last = enter_step();
      fragments[1].add_to(sums.bands);
    }
    fragments[1].add_to(sums.bands);

    sums.add_bias(p, job.from(row, col));
    sums.write(p, job.from(row, col), shared.slabs[own]);
  }
  // Shared memory must outlive the last copies, which are of zeros.
  ptx::wait_for_copies();
#else
  __trap();
#endif
}

}  // namespace
}  // namespace grouped

template <>
Status launch(const GroupedProductOn<MatrixUnit::MmaSync>& p, Stream stream) {
  using namespace grouped;
  return dispatch_product(p, [&]<class T, GroupedForm kForm>() {
    return launch_with_shared<Storage<T, kForm>>(
        grouped_mma_sync<T, kForm>, persistent_blocks(p, kCols, kBlocksPerMultiprocessor), kThreads,
        stream, static_cast<const GroupedProduct&>(p));
  });
}

}  // namespace torch_ext::cuda
