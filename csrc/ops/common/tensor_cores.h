// Whether a call can run on the tensor-core kernels, and on which.
#pragma once

#include "ops/common/call.h"
#include "params/matrix_unit.h"

namespace torch_ext {

// The compiled target that a GPU runs, as 10 * major + minor; 0 if the build has none for it.
int running_target(c10::Device device);

// Why the target or the type rules them out, for the log; null if neither does.
const char* tensor_core_unsupported_reason(int target, ScalarType type);
const char* tensor_core_unsupported_reason(const Call& call);

// TORCH_EXT_FORCE_MMA_SYNC=1 lets one Hopper GPU test both.
MatrixUnit matrix_unit(const Call& call);

constexpr const char* name_of(MatrixUnit unit) {
  return unit == MatrixUnit::Wgmma ? "wgmma kernel" : "mma.sync kernel";
}

// Whether cp.async and TMA can read the tensor where it lies: the last dimension is dense, and the
// start and the other strides are positive multiples of 16 bytes.
bool has_aligned_rows(const Tensor& tensor);

// For structs that have no CPU kernel.
template <class Params>
void launch_on_gpu(const Call& call, const Params& params) {
  if constexpr (TORCH_EXT_WITH_CUDA) {
    device::check_launch(cuda::launch(params, device::current_stream(call.device)));
  }
}

}  // namespace torch_ext
