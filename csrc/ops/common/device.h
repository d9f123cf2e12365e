// The host code's one door to a device. The simulator's build replaces device.cpp and nothing else.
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
void launch(c10::Device device, const Params& params) {
  if (device.is_cpu()) {
    cpu::launch(params);
  } else if constexpr (TORCH_EXT_WITH_CUDA) {
    check_launch(cuda::launch(params, current_stream(device)));
  }
}

}  // namespace torch_ext::device
