// Whether a call can run on the tensor-core kernels, and on which.
#pragma once

#include "ops/common/call.h"
#include "params/matrix_unit.h"

namespace torch_ext {

// The compiled target that a GPU runs, as 10 * major + minor; 0 if the build has none for it.
int running_target(c10::Device device);

// Why the tensor-core kernels cannot run for this target and type, for the log; null if they can.
const char* tensor_core_unsupported_reason(int target, ScalarType type);
const char* tensor_core_unsupported_reason(const Call& call);

// wgmma on Hopper, and mma.sync elsewhere. TORCH_EXT_FORCE_MMA_SYNC=1 selects mma.sync on Hopper
// too, so that one GPU can test both.
MatrixUnit matrix_unit(const Call& call);

constexpr const char* name_of(MatrixUnit unit) {
  return unit == MatrixUnit::Wgmma ? "wgmma kernel" : "mma.sync kernel";
}

// Whether cp.async and TMA can read the tensor without a copy: the last dimension is dense, and the
// start and the other strides are positive multiples of 16 bytes.
bool has_aligned_rows(const Tensor& tensor);

// Launches a kernel that has no CPU version.
template <class Params>
void launch_on_gpu(const Call& call, const Params& params) {
  device::launch_on_gpu(call.device, params);
}

}  // namespace torch_ext
