#include "ops/common/tensor_cores.h"

namespace torch_ext {

int running_target(c10::Device device) {
  if constexpr (TORCH_EXT_WITH_CUDA) return cuda::target_for(device::compute_capability(device));
  return 0;
}

const char* tensor_core_unsupported_reason(int target, ScalarType type) {
  if (c10::elementSize(type) != 2) return "tensor cores need float16 or bfloat16";
  if (target < 80) return "tensor cores need a GPU and a build for compute capability 8.0 or later";
  return nullptr;
}

const char* tensor_core_unsupported_reason(const Call& call) {
  if (call.device.is_cpu()) return "tensor cores need a GPU";
  return tensor_core_unsupported_reason(running_target(call.device), call.type);
}

MatrixUnit matrix_unit(const Call& call) {
  const bool is_forced = is_env_flag_set("TORCH_EXT_FORCE_MMA_SYNC");
  // setup.py always builds 9.0 as 90a, which only Hopper itself runs.
  const bool is_hopper =
      device::compute_capability(call.device) == 90 && running_target(call.device) == 90;
  return is_hopper && !is_forced ? MatrixUnit::Wgmma : MatrixUnit::MmaSync;
}

bool has_aligned_rows(const Tensor& tensor) {
  if (tensor.is_neg() || reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 != 0)
    return false;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    const int64_t bytes = tensor.stride(dim) * tensor.element_size();
    if (tensor.size(dim) > 1 && (bytes == 0 || bytes % 16 != 0)) return false;
  }
  return tensor.size(-1) == 1 || tensor.stride(-1) == 1;
}

}  // namespace torch_ext
