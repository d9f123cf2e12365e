// Dropout-add: out = dropout(input) + residual.
//
// Each thread takes one pack of 8 elements. The mask is computed from the seed and not loaded, so
// each result costs two reads and one write.
#include "params/dropout.h"

#include "cuda/common/elementwise.cuh"

namespace torch_ext::cuda {

// The dropout mask of one pack: element i is kept if its byte is at least the threshold.
struct KeptPack {
  Pack<uint8_t> bytes;
  uint32_t threshold;

  __device__ bool operator()(int i) const { return bytes[i] >= threshold; }
};

__device__ __forceinline__ KeptPack keep_mask(const Dropout& dropout, const PackPosition& at) {
  if (dropout.seed == nullptr) {
    return dropout.stored ? KeptPack{at.load<uint8_t>(dropout.stored), 1} : KeptPack{};
  }
  const uint64_t seed = *dropout.seed, row = dropout.first_row + at.row;
  const uint64_t draw_index = static_cast<uint64_t>(at.col) / Dropout::kColsPerDraw;
  const auto [a, b, c, d] = philox::generate(seed, row, draw_index).words;
  const bool is_upper = (at.col & kPack) != 0;
  return {{is_upper ? c : a, is_upper ? d : b}, dropout.threshold(seed, row, draw_index)};
}

template <class T>
__global__ void dropout_add(const __grid_constant__ DropoutAdd params) {
  const PackPosition at(params);
  if (at.row >= params.rows) return;

  const Pack<T> input = at.load<T>(params.input);
  const Pack<T> residual = at.load<T>(params.residual);
  const KeptPack kept = keep_mask(params.dropout, at);
  const auto scale = static_cast<opmath_t<T>>(params.dropout.keep_scale);
  at.store<T>(params.out,
              generate([&](int i) { return input[i] * (kept(i) ? scale : 0) + residual[i]; }));
  if (params.keep) at.store<uint8_t>(params.keep, bit_cast<Pack<uint8_t>>(generate(kept)));
}

template <>
Status launch(const DropoutAdd& params, Stream stream) {
  return dispatch(params.out.dtype,
                  [&]<class T> { launch_elementwise(dropout_add<T>, params, stream); });
}

}  // namespace torch_ext::cuda
