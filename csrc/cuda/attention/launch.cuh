// The kernels of fused attention, each in a file of its own.
#pragma once

#include "cuda/common/tensor_core_launch.cuh"
#include "params/attention.h"

namespace torch_ext::cuda::attention {

Status forward_with_mma(const AttentionProblem& problem, Stream stream);
Status forward_with_wgmma(const AttentionProblem& problem, Stream stream);
Status backward_with_mma(const AttentionBackward& params, Stream stream);
Status backward_with_wgmma(const AttentionBackward& params, Stream stream);

// Returns start.operator()<T, kSize>(), with the size of the tiles that hold a head.
template <class Start>
Status dispatch_tiles(const AttentionProblem& problem, Start start) {
  return dispatch_16_bit(problem.dtype, [&]<class T> {
    return problem.tile_size() == 64 ? start.template operator()<T, 64>()
                                     : start.template operator()<T, 128>();
  });
}

// For boxes of `box_rows`, at (column, row, head, batch item).
inline Status encode_map(CUtensorMap& map, const AttentionProblem& problem, const Heads& tensor,
                         int heads, int length, uint32_t box_rows) {
  return cuda::encode_map(map, {tensor.data,
                                problem.dtype,
                                {tensor.size, length, heads, problem.batch},
                                {tensor.row_stride, tensor.head_stride, tensor.batch_stride},
                                box_rows});
}

}  // namespace torch_ext::cuda::attention
