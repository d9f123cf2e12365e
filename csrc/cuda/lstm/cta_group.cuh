// A block's place in its CTA group, the slice that the CTA group runs, and the CTA group's exchange
// at each step. kernels/lstm_plan.h says what those are.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/lstm/cell.cuh"
#include "cuda/ptx/counter.cuh"
#include "params/lstm_persistent.h"

#ifndef TORCH_EXT_TUNE_LSTM_WARPS
#define TORCH_EXT_TUNE_LSTM_WARPS 8  // sweep: 4
#endif

namespace torch_ext::cuda {

constexpr int kLstmWarps = TORCH_EXT_TUNE_LSTM_WARPS;
constexpr int kLstmThreads = kLstmWarps * kWarp;

// A cell is one hidden unit of one sequence. A thread's cells share a unit, and a warp has the
// block's 16 units for two neighbouring sequences.
constexpr int kSequencesAtOnce = kLstmThreads / kUnitsPerBlock;
static_assert(kWarp % kSequencesAtOnce == 0, "a lane holds the length of each place in a slice");

template <int kSliceSize>
constexpr int kCellsPerThread = ceil_div(kSliceSize, kSequencesAtOnce);

__device__ __forceinline__ int place_in_slice(int cell) {
  return threadIdx.x / kUnitsPerBlock + cell * kSequencesAtOnce;
}

// Hides where a value came from, so that the compiler keeps it in a register. It would rather work
// it out again at every step, where the whole CTA group waits for that.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  return __shfl_sync(~0U, value, lane());
}

struct CtaPosition {
  uint32_t group, first_unit;  // the CTA group among those of its direction, which is blockIdx.y

  __device__ explicit CtaPosition(const LstmPlan& plan)
      : group(blockIdx.x / plan.ctas_per_group),
        first_unit(blockIdx.x % plan.ctas_per_group * kUnitsPerBlock) {}

  // That of this thread's cells.
  __device__ int unit() const { return first_unit + threadIdx.x % kUnitsPerBlock; }
};

// Each sequence keeps its own time, so that in either direction all start together, and one is
// running for as long as the step is below its length.
template <int kSize>
class Slice {
 public:
  static constexpr int kCells = kCellsPerThread<kSize>;

  const int unit;
  int longest;  // the same throughout the CTA group

  // `runs_backward` is about the order in which this kernel visits time.
  template <class Params>
  __device__ __forceinline__ Slice(const Params& params, int index, int unit, bool runs_backward)
      : unit(unit),
        units_(params.units),
        batch_(params.batch),
        row_step_(runs_backward ? -batch_ : batch_) {
    const int place = index * kSize + lane();
    int sequence = kAbsent, length = 0;
    if (lane() < kSize && place < params.batch) {
      sequence = params.order != nullptr ? params.order[place] : place;
      const int64_t given = params.lengths != nullptr ? params.lengths[sequence] : params.steps;
      check_length(given, params.steps);
      length = given;
    }
    longest = __reduce_max_sync(~0U, length);
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      sequences_[cell] = __shfl_sync(~0U, sequence, place_in_slice(cell));
      lengths_[cell] = __shfl_sync(~0U, length, place_in_slice(cell));
      if (unit >= params.units) sequences_[cell] = kAbsent, lengths_[cell] = 0;
      first_rows_[cell] = sequences_[cell] + (runs_backward ? lengths_[cell] - 1 : 0) * batch_;
    }
  }

  // Calls body(cell, place in a state) for this thread's cells that exist. The whole warp calls it.
  template <class Body>
  __device__ __forceinline__ void for_each_cell(Body body) const {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      // Or the addresses of the first state would be kept through every step, for the last.
      const int sequence = opaque(sequences_[cell]);
      if (sequence != kAbsent) body(cell, int64_t{sequence} * units_ + unit);
    }
  }

  __device__ __forceinline__ bool is_running(int cell, int step) const {
    return step < lengths_[cell];
  }

  // Calls body(cell, row) for those that run at `step`.
  template <class Body>
  __device__ __forceinline__ void for_each_running(int step, Body body) const {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      if (is_running(cell, step)) body(cell, first_rows_[cell] + step * row_step_);
    }
  }

  // Calls body(row) for each row past the end of each cell's sequence.
  template <class Body>
  __device__ __forceinline__ void for_each_padding(int steps, Body body) const {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      if (sequences_[cell] == kAbsent) continue;
#pragma unroll 1
      for (int time = lengths_[cell]; time < steps; ++time) body(time * batch_ + sequences_[cell]);
    }
  }

 private:
  static constexpr int kAbsent = -1;

  const int units_, batch_, row_step_;
  int sequences_[kCells], lengths_[kCells], first_rows_[kCells];
};

// At each step every block of a CTA group writes its units' part of a message, and then reads all
// of it. A block calls put, send and receive in that order, over and over.
//
// Ordering: the block's barrier puts every thread's writes before one thread's release of the
// counter, and another's acquire before every thread's reads. A block sends message n + 1 only
// after it has read message n, so once n + 1 is complete, n + 2 can take the place of n.
//
// The workspace starts as zeros, which stay in the units that pad the last chunk. The place of a
// sequence that has ended keeps old values, which reach only that sequence's own, unused sums.
template <class T, int kSliceSize, int kValues>
class Exchange {
 public:
  __device__ Exchange(void* workspace, const LstmPlan& plan, const CtaPosition& cta)
      : ctas_per_group_(plan.ctas_per_group), to_other_(plan.message_bytes) {
    const int64_t group = blockIdx.y * plan.groups_per_direction + cta.group;
    char* memory = static_cast<char*>(workspace) + group * plan.workspace_bytes_per_group();
    counter_ = reinterpret_cast<uint32_t*>(memory);
    outgoing_ = memory + kCounterBytes +
                sizeof(T) * opaque(index(cta.unit() / kUnitsPerChunk, 0, place_in_slice(0)) +
                                   cta.unit() % kUnitsPerChunk);
    incoming_ = memory + kCounterBytes + sizeof(T) * (index(warp(), 0, 0) + lane() * kPack);
  }

  // Where a chunk of units starts. A warp reads those of 8 sequences as 512 bytes in a row.
  __device__ static constexpr int index(int chunk, int value, int place) {
    return ((chunk * kValues + value) * kSliceSize + place) * kUnitsPerChunk;
  }

  __device__ __forceinline__ void put(int cell, int value, T contents) const {
    reinterpret_cast<T*>(outgoing_)[index(0, value, cell * kSequencesAtOnce)] = contents;
  }

  __device__ __forceinline__ void send() const {
    __syncthreads();
    if (threadIdx.x == kSender) ptx::increment_and_release(counter_);
  }

  // Waits for the whole message, which stays valid until the next `send`. Returns this lane's
  // first 16 bytes of the chunk that has the warp's number.
  __device__ __forceinline__ const uint4* receive() {
    const auto* message = reinterpret_cast<const uint4*>(incoming_);
    incoming_ += to_other_, outgoing_ += to_other_, to_other_ = -to_other_;
    expected_ += ctas_per_group_;
    if (threadIdx.x == kReceiver) ptx::wait_and_acquire(counter_, expected_);
    __syncthreads();
    return message;
  }

 private:
  // A release stalls its warp, so another one polls. With slices of 8 neither has any cells.
  static constexpr int kSender = kLstmThreads - kWarp, kReceiver = kSender - kWarp;

  const int ctas_per_group_;
  int to_other_;  // the bytes from this message to the next, as two alternate
  uint32_t expected_ = 0;
  uint32_t* counter_;
  char *outgoing_, *incoming_;
};

}  // namespace torch_ext::cuda
