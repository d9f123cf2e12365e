// A block's share of the product with W_hh, for its 16 units u and each sequence s of a slice:
//
//   forward   sums[gate][u][s] = sum over v       of W_hh[gate][u][v] * h[s][v]
//   backward  sum[u][s]        = sum over gate, v of W_hh[gate][v][u] * dz[s][gate][v]
//
// The weights are mma's left operand, so that 8 sequences fill the right one. The warps alternate
// at chunks of 32 units v, and add up through shared memory. So each weight, and each value of the
// message, is needed by one lane alone: the message goes straight from L2 into registers, and the
// weights lie in shared memory as that lane's own fragments.
//
// The order within a sum is free. Lane t of each four takes a chunk's units 8t to 8t + 7, which is
// one 16-byte load: the first four for one mma, and the rest for a second.
#pragma once

#include "cuda/lstm/column.cuh"
#include "cuda/lstm/cta_group.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"

// How many 16-byte loads of the message a thread has in flight, for each 8 sequences of a slice.
#ifndef TORCH_EXT_TUNE_LSTM_LOADS
#define TORCH_EXT_TUNE_LSTM_LOADS 8  // sweep: 4
#endif

namespace torch_ext::cuda {

template <class T, int kSliceSize, LstmPass kPass>
class RecurrentProduct {
  static constexpr bool kIsForward = kPass == LstmPass::Forward;
  static constexpr int kValues = values_per_unit(kPass);
  static constexpr int kTiles = kSliceSize / 8;
  // More than a hidden size of 1024 has would only cost registers.
  static constexpr int kChunksInFlight =
      std::min(TORCH_EXT_TUNE_LSTM_LOADS / kValues, 1024 / (kUnitsPerChunk * kLstmWarps));
  static_assert(kChunksInFlight > 0);
  // A chunk's weights make a fragment for each half and gate. Slices of 8 are short of registers.
  static constexpr int kFragments = 2 * kLstmGates;
  static constexpr int kFragmentsAhead = kSliceSize == 8 ? kFragments / 2 : kFragments;
  // Backward adds the gates up, so it needs separate sums only to keep several mma under way.
  static constexpr int kChains = kIsForward ? kLstmGates : kTiles < 4 ? 2 : 1;

 public:
  using Message = Exchange<T, kSliceSize, kValues>;

  struct alignas(sums_per_unit(kPass) * sizeof(float)) Sums {
    float values[sums_per_unit(kPass)];
  };

  // This warp takes every chunk of the form warp + i * kLstmWarps. Below, it counts them by i.
  __device__ explicit RecurrentProduct(int units)
      : units_(units),
        chunks_(opaque(((units - 1) / kUnitsPerChunk + kLstmWarps - warp()) / kLstmWarps)) {
    // The partial sums come first, and then the weights.
    extern __shared__ uint4 lstm_shared[];
    const uint32_t first = ptx::shared_address(lstm_shared);
    const int first_fragment = warp() * kFragments * kWarp + lane();
    fragments_ = opaque(first + partial_offset(kLstmWarps, 0, 0) + first_fragment * sizeof(uint4));
    sums_out_ = opaque(first + partial_offset(warp(), fragment_col(0, 0), fragment_row(0)));
    sums_in_ = opaque(first + partial_offset(0, place_in_slice(0), threadIdx.x % kUnitsPerBlock));
  }

  // Needs no barrier, as a thread stores only what it will load itself.
  __device__ __forceinline__ void load_weights(const Strided<const void>& weight,
                                               int first_unit) const {
    const Column<const uint16_t> rows(weight, 0);
    const int own = first_unit + lane() / 4, first_chunk = warp();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      const int other = (first_chunk + chunk * kLstmWarps) * kUnitsPerChunk + lane() % 4 * 8;
#pragma unroll 1
      for (int gate = 0; gate < kLstmGates; ++gate) {
        const auto element = [&](int down, int across) -> uint32_t {
          if (own + down >= units_ || other + across >= units_) return 0;
          return __ldg(kIsForward ? &rows[gate * units_ + own + down] + other + across
                                  : &rows[gate * units_ + other + across] + own + down);
        };
        const auto pair = [&](int down, int across) {
          return element(down, across) | element(down, across + 1) << 16;
        };
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          in_shared<uint4>(fragments_)[fragment_index(chunk, half * kLstmGates + gate)] = {
              pair(0, 4 * half), pair(8, 4 * half), pair(0, 4 * half + 2), pair(8, 4 * half + 2)};
        }
      }
    }
  }

  // Waits for the message that was sent last, and multiplies it. The whole block calls this.
  __device__ __forceinline__ void multiply(Message& exchange) const {
    Accumulators sums = {};
    // The first weights are fetched while the message is under way.
    const uint4* fragments = in_shared<uint4>(fragments_);
    uint4 weights[kFragmentsAhead];
#pragma unroll
    for (int j = 0; j < kFragmentsAhead; ++j) {
      if (chunks_ > 0) weights[j] = fragments[fragment_index(0, j)];
    }
    const uint4* message = exchange.receive();

    // Whatever has been used makes room at once for what comes next.
    Chunk loaded[kChunksInFlight];
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) {
      if (i < chunks_) load(message + i * kMessageStride, loaded[i]);
    }
#pragma unroll 1
    for (int left = chunks_; left > 0; left -= kChunksInFlight) {
      message += kChunksInFlight * kMessageStride;
#pragma unroll
      for (int i = 0; i < kChunksInFlight; ++i) {
        if (i >= left) break;
#pragma unroll
        for (int j = 0; j < kFragments; ++j) {
          const int gate = j % kLstmGates, half = j / kLstmGates, next = j + kFragmentsAhead;
          uint4& weight = weights[j % kFragmentsAhead];
          accumulate(weight, loaded[i][gate % kValues], half, sums[gate % kChains]);
          const int chunk = i + next / kFragments;
          if (chunk < left) weight = fragments[fragment_index(chunk, next % kFragments)];
        }
        if (i + kChunksInFlight < left) load(message + i * kMessageStride, loaded[i]);
      }
      fragments += fragment_index(kChunksInFlight, 0);
    }
    store_partial(sums);
    __syncthreads();
  }

  // The result of `multiply` for one of this thread's cells.
  __device__ __forceinline__ Sums sums_of(int cell) const {
    if (kSliceSize < kSequencesAtOnce && place_in_slice(cell) >= kSliceSize) return {};
    const auto partial = [&](int warp) {
      return *in_shared<Sums>(sums_in_ + partial_offset(warp, cell * kSequencesAtOnce, 0));
    };
    Sums total = partial(0);
#pragma unroll
    for (int warp = 1; warp < kLstmWarps; ++warp) {
      const Sums more = partial(warp);
#pragma unroll
      for (int i = 0; i < sums_per_unit(kPass); ++i) total.values[i] += more.values[i];
    }
    return total;
  }

 private:
  using Chunk = uint4[kValues][kTiles];
  using Accumulators = Accumulator<kSliceSize>[kChains];

  static constexpr int kMessageStride = Message::index(kLstmWarps, 0, 0) / kPack;

  template <class Element>
  __device__ static Element* in_shared(uint32_t address) {
    return static_cast<Element*>(__cvta_shared_to_generic(address));
  }

  // In bytes.
  __device__ static constexpr uint32_t partial_offset(int warp, uint32_t place, int unit) {
    return (warp * kSliceSize + place) / 2 * partial_sum_bytes(kPass) +
           (place % 2 * kUnitsPerBlock + unit) * sizeof(Sums);
  }

  // From one of this thread's fragments to another.
  __device__ static constexpr int fragment_index(int chunk, int fragment) {
    return (chunk * kLstmWarps * kFragments + fragment) * kWarp;
  }

  // Past L1, where nothing would be used twice.
  __device__ __forceinline__ static void load(const uint4* first, Chunk& chunk) {
#pragma unroll
    for (int value = 0; value < kValues; ++value) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        chunk[value][tile] = __ldcg(first + Message::index(0, value, 8 * tile) / kPack);
      }
    }
  }

  __device__ __forceinline__ static void accumulate(const uint4& a, const uint4 (&b)[kTiles],
                                                    int half, Accumulator<kSliceSize>& sums) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      ptx::mma<T>(sums[tile], {a.x, a.y, a.z, a.w}, half == 0 ? b[tile].x : b[tile].z,
                  half == 0 ? b[tile].y : b[tile].w);
    }
  }

  __device__ __forceinline__ void store_partial(Accumulators& sums) const {
    for_each_element(sums[0], [&](float first, int tile, int i) {
      Sums own{first};
#pragma unroll
      for (int chain = 1; chain < kChains; ++chain) {
        if constexpr (kIsForward) {
          own.values[chain] = sums[chain][tile][i];
        } else {
          own.values[0] += sums[chain][tile][i];
        }
      }
      *in_shared<Sums>(sums_out_ + partial_offset(0, 8 * tile + i % 2, i / 2 * 8)) = own;
    });
  }

  const int units_, chunks_;
  uint32_t fragments_, sums_out_, sums_in_;  // where this thread's start in shared memory
};

}  // namespace torch_ext::cuda
