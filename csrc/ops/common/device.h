// Launching a kernel on the CPU or a GPU, and the facts about a GPU that host code needs.
//
// device.cpp is the only host file that includes CUDA's headers or calls its runtime, so the
// simulator's build replaces that file alone. Host code also calls into the .cu files, through
// three functions that need no CUDA header: cuda::launch (below), cuda::target_for
// (tensor_cores.cpp) and cuda::describe_device (lstm/persistent.cpp). TORCH_EXT_WITH_CUDA guards
// each of those calls.
#pragma once

#include <c10/core/Device.h>

#include "cpu/common/launch.h"
#include "cuda/common/launch.h"

namespace torch_ext::device {

// Throws unless this build has kernels for `device`, which is neither the CPU nor meta.
void check_supported(const char* op, c10::Device device);

// These take a device that passed check_supported.
cuda::Stream current_stream(c10::Device device);
int multiprocessor_count(c10::Device device);
int compute_capability(c10::Device device);  // 10 * major + minor

// Throws if `status`, a cudaError_t, is an error.
void check_launch(cuda::Status status);

template <class Params>
void launch_on_gpu(c10::Device device, const Params& params) {
  if constexpr (TORCH_EXT_WITH_CUDA) check_launch(cuda::launch(params, current_stream(device)));
}

template <class Params>
void launch(c10::Device device, const Params& params) {
  if (device.is_cpu()) {
    cpu::launch(params);
  } else {
    launch_on_gpu(device, params);
  }
}

}  // namespace torch_ext::device
