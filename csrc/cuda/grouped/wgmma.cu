// A grouped product on wgmma: result = left right (+ bias), or result += left right.
//
// A block takes tiles of 128 x 192 until none are left. One thread loads their operands by TMA, in
// steps of 64, into a ring of stages. Two warpgroups take the tiles in turn, so that one multiplies
// while the other writes. An aligned fp32 result leaves by TMA, which adds it in L2: the old values
// never reach the multiprocessor.
//
// A step reads 40 KB, mostly from L2. Each element of the result is written, or added to, once.
#include "cuda/common/pipeline.cuh"
#include "cuda/grouped/epilogue.cuh"

#ifndef TORCH_EXT_TUNE_GROUPED_MATMUL_COLS
#define TORCH_EXT_TUNE_GROUPED_MATMUL_COLS 192  // sweep: 128
#endif
#ifndef TORCH_EXT_TUNE_GROUPED_MATMUL_STAGES
#define TORCH_EXT_TUNE_GROUPED_MATMUL_STAGES 5  // sweep: 4
#endif
#ifndef TORCH_EXT_TUNE_GROUPED_MATMUL_REDUCE_STAGES
#define TORCH_EXT_TUNE_GROUPED_MATMUL_REDUCE_STAGES 4  // sweep: 3 5
#endif
#ifndef TORCH_EXT_TUNE_GROUPED_MATMUL_EVICTS_FIRST
#define TORCH_EXT_TUNE_GROUPED_MATMUL_EVICTS_FIRST 1  // sweep: 0
#endif

namespace torch_ext::cuda {
namespace grouped {
namespace {

constexpr int kCols = TORCH_EXT_TUNE_GROUPED_MATMUL_COLS, kSharedBytes = 227 * 1024;
constexpr int kBandStride = 64, kBands = Strip::kMaxRows / kBandStride;
[[maybe_unused]] constexpr int kProducerRegisters = 24;

// The result passes through L2 once, and must not push out the operands that the next tiles share.
[[maybe_unused]] constexpr auto kEviction =
    TORCH_EXT_TUNE_GROUPED_MATMUL_EVICTS_FIRST ? ptx::Eviction::First : ptx::Eviction::Normal;

template <class T, GroupedForm kForm>
using WarpSums = Sums<T, kForm, kBands, kBandStride, kCols>;

struct Maps {
  CUtensorMap left, right, result;
};

struct Assignment {
  Job job;
  uint32_t first_turn;  // in the ring of stages
};

template <class T, GroupedForm kForm>
struct Storage {
  // Only Reduce has an fp32 result. It gives up a stage to keep several slabs in flight.
  static constexpr int kStages = kForm == GroupedForm::Reduce
                                     ? TORCH_EXT_TUNE_GROUPED_MATMUL_REDUCE_STAGES
                                     : TORCH_EXT_TUNE_GROUPED_MATMUL_STAGES;
  static constexpr int kSpareBytes = kSharedBytes - kStages * sizeof(Stage<T, kForm, kCols>);
  static constexpr int kSlabs = kSpareBytes / (kConsumers * kWarpgroupWarps * sizeof(Slab));
  static_assert(kStages >= 2 && kSlabs >= 1);

  Stage<T, kForm, kCols> stages[kStages];
  Slab slabs[kConsumers * kWarpgroupWarps][kSlabs];
  Assignment assignments[kConsumers];
  Pipeline<kStages> steps;
  Pipeline<kConsumers> jobs;
  ptx::Mbarrier has_multiplied[kConsumers];

  __device__ void init_pipelines() {
    steps.init(kWarpgroupWarps);
    jobs.init(kWarpgroupWarps);
    for (auto& barrier : has_multiplied) barrier.init(kWarpgroupWarps);
  }
};

__host__ __device__ bool leaves_by_tma(const GroupedProduct& p) {
  return p.result_is_fp32 && p.result_is_aligned;
}

// Reduce sees an operand as a window of 64 tokens that can start at any token. A group's last step
// reads from before the window's start, where TMA gives zeros, and so stops at the group's end.
MappedTensor windows(const GroupedProduct& p, const GroupedMatrices<const void>& operand,
                     int width) {
  const int64_t stride = operand.row_stride;
  return {operand.data, p.dtype, {width, kStep, p.work.depth, 1}, {stride, stride, 0}, kStep};
}

template <class Void>
MappedTensor matrices(const GroupedMatrices<Void>& tensor, Dtype dtype, int groups, int rows,
                      int cols, uint32_t box_rows) {
  return {tensor.data,
          dtype,
          {cols, rows, groups, 1},
          {tensor.row_stride, tensor.group_stride, 0},
          box_rows};
}

// An empty tensor can have no map, and no job reads one.
Status encode_maps(Maps& maps, const GroupedProduct& p) {
  const GroupedWork& w = p.work;
  if (leaves_by_tma(p)) {
    TORCH_EXT_RETURN_IF_ERROR(encode_map(
        maps.result, matrices(p.result, Dtype::Float32, w.groups, w.rows, w.cols, kBandRows)));
  }
  if (w.depth == 0 || w.groups == 0) return cudaSuccess;
  if (w.form == GroupedForm::Reduce) {
    TORCH_EXT_RETURN_IF_ERROR(encode_map(maps.left, windows(p, p.left, w.rows)));
    return encode_map(maps.right, windows(p, p.right, w.cols));
  }
  TORCH_EXT_RETURN_IF_ERROR(
      encode_map(maps.left, matrices(p.left, p.dtype, 1, w.rows, w.depth, Strip::kMaxRows)));
  return encode_map(maps.right, w.form == GroupedForm::Multiply
                                    ? matrices(p.right, p.dtype, w.groups, w.depth, w.cols, kStep)
                                    : matrices(p.right, p.dtype, w.groups, w.cols, w.depth, kCols));
}

template <class T, GroupedForm kForm>
__device__ __forceinline__ void load_step(Stage<T, kForm, kCols>& stage, ptx::Mbarrier& barrier,
                                          const Maps& maps, const Job& job, int done) {
  if constexpr (kForm == GroupedForm::Reduce) {
    const int token = job.depth_begin + done, in_window = min(job.depth - done - kStep, 0);
    stage.left.tma_load(maps.left, barrier, job.row, in_window, token, 0);
    stage.right.tma_load(maps.right, barrier, job.col, in_window, token, 0);
  } else {
    // The next group's tokens may come along. They reach only rows that are not written.
    constexpr bool kRight = kTransposesRight<kForm>;
    stage.left.tma_load(maps.left, barrier, done, job.row, 0, 0);
    stage.right.tma_load(maps.right, barrier, kRight ? job.col : done, kRight ? done : job.col,
                         job.group, 0);
  }
}

template <class T, GroupedForm kForm>
__device__ __forceinline__ void produce(Storage<T, kForm>& shared, const GroupedWork& work,
                                        const Maps& maps) {
  if (threadIdx.x != 0) return;
  uint32_t jobs = 0, turn = 0;
  const auto assign = [&](const Job& job) {
    shared.jobs.produce(jobs++, 0, [&](int slot) { shared.assignments[slot] = {job, turn}; });
  };
  for (Job job = first_job<kCols>(work); job; job = take_job<kCols>(work)) {
    assign(job);
#pragma unroll 1
    for (int done = 0; done < job.depth; done += kStep, ++turn) {
      auto& stage = shared.stages[shared.steps.stage(turn)];
      load_step(stage, shared.steps.produce(turn, sizeof(stage)), maps, job, done);
    }
  }
  for (int consumer = 0; consumer < kConsumers; ++consumer) assign({});
}

// Starts one step's products.
template <class T, GroupedForm kForm>
__device__ __forceinline__ void multiply_step(Accumulator<kCols> (&bands)[kBands],
                                              const Stage<T, kForm, kCols>& stage, bool adds) {
  constexpr bool kLeft = kTransposesLeft<kForm>, kRight = kTransposesRight<kForm>;
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kStep; k += 16) {
    const auto b = stage.right.template operand<kRight>(kRight ? k : 0, kRight ? 0 : k);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int m = band * kBandStride;
      ptx::wgmma<T>(bands[band], stage.left.template operand<kLeft>(kLeft ? k : m, kLeft ? m : k),
                    b, adds || k > 0);
    }
  }
  ptx::wgmma_commit();
}

// Sums a job's steps. `has_multiplied` lets the other warpgroup queue up behind the last of them.
template <class T, GroupedForm kForm>
__device__ __forceinline__ void multiply(WarpSums<T, kForm>& sums, Storage<T, kForm>& shared,
                                         uint32_t turn, int depth, ptx::Mbarrier& has_multiplied) {
  const auto hand_over = [&] {
    __syncwarp();
    if (lane() == 0) has_multiplied.arrive();
  };
  // On a path of its own: ptxas serialises products whose wait can be reached without them.
  if (depth == 0) {
    hand_over();
    return sums.clear();
  }

  int done = 0;
#pragma unroll 1
  do {
    shared.steps.wait(turn);
    multiply_step(sums.bands, shared.stages[shared.steps.stage(turn)], /*adds=*/done > 0);
    ptx::wgmma_wait<1>();
    if (done > 0) shared.steps.release(turn - 1);
    ++turn;
  } while ((done += kStep) < depth);
  hand_over();
  ptx::wgmma_wait();
  for (auto& band : sums.bands) ptx::pin(band);
  shared.steps.release(turn - 1);
}

// Each warp sends its own slabs, in a ring, so that none waits for another.
template <class T, GroupedForm kForm, int kSlabs>
__device__ __forceinline__ void send(const WarpSums<T, kForm>& sums, const Job& job,
                                     const CUtensorMap& map, bool adds, Slab (&slabs)[kSlabs],
                                     uint32_t& sent) {
  sums.for_each_slab(job, [&](const Job& part, const auto* groups) {
    Slab& slab = slabs[sent++ % kSlabs];
    if (lane() == 0) ptx::wait_for_store_sources<kSlabs - 1>();
    __syncwarp();
    slab.fill(groups);
    ptx::fence_async_proxy();
    __syncwarp();
    if (lane() != 0) return;
    const uint32_t source = ptx::shared_address(&slab);
    adds ? ptx::tma_reduce_add<kEviction>(map, source, part.col, part.row, part.group, 0)
         : ptx::tma_store<kEviction>(map, source, part.col, part.row, part.group, 0);
    ptx::commit_stores();
  });
}

template <class T, GroupedForm kForm>
__device__ __forceinline__ void consume(Storage<T, kForm>& shared, const GroupedProduct& p,
                                        const Maps& maps, uint32_t own_warp) {
  const uint32_t consumer = own_warp / kWarpgroupWarps;
  uint32_t sent = 0;
  for (uint32_t jobs = consumer;; jobs += kConsumers) {
    shared.jobs.wait(jobs);
    const Assignment assignment = shared.assignments[consumer];
    shared.jobs.release(jobs);
    if (!assignment.job) break;
    const Job job = assignment.job.from(own_warp % kWarpgroupWarps * kBandRows, 0);
    WarpSums<T, kForm> sums;

    // The job before must be through the ring: a parity cannot tell its turns from ours.
    shared.has_multiplied[consumer ^ 1].wait((jobs - 1) / kConsumers % 2);
    // Broadcast, so that the descriptors are worked out in uniform registers.
    multiply(sums, shared, __shfl_sync(~0U, assignment.first_turn, 0),
             __shfl_sync(~0U, job.depth, 0), shared.has_multiplied[consumer]);

    sums.add_bias(p, job);
    if (kForm == GroupedForm::Reduce && leaves_by_tma(p)) {
      send(sums, job, maps.result, p.work.adds, shared.slabs[own_warp], sent);
    } else {
      sums.write(p, job, shared.slabs[own_warp][0]);
    }
  }
  // Shared memory must outlive the stores that read it.
  if (lane() == 0) ptx::wait_for_store_sources();
}

template <class T, GroupedForm kForm>
__global__ void __launch_bounds__(kSpecialisedThreads, 1)
    grouped_wgmma(const GroupedProduct p, const __grid_constant__ Maps maps) {
#if TORCH_EXT_HAS_WGMMA
  auto& shared = shared_storage<Storage<T, kForm>>();
  static_assert(sizeof(shared) <= kSharedBytes);
  specialise<kProducerRegisters>(
      shared, [&] { produce(shared, p.work, maps); },
      [&](int warp) { consume(shared, p, maps, warp); });
#else
  __trap();
#endif
}

}  // namespace
}  // namespace grouped

template <>
Status launch(const GroupedProductOn<MatrixUnit::Wgmma>& p, Stream stream) {
  using namespace grouped;
  Maps maps{};
  TORCH_EXT_RETURN_IF_ERROR(encode_maps(maps, p));
  return dispatch_product(p, [&]<class T, GroupedForm kForm>() {
    return launch_with_shared<Storage<T, kForm>>(
        grouped_wgmma<T, kForm>, persistent_blocks(p, kCols, 1), kSpecialisedThreads, stream,
        static_cast<const GroupedProduct&>(p), maps);
  });
}

}  // namespace torch_ext::cuda
