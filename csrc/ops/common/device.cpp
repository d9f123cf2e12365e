#include "ops/common/device.h"

#include <c10/util/Exception.h>

#if TORCH_EXT_WITH_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace torch_ext::device {

void check_supported(const char* op, c10::Device device) {
  TORCH_CHECK(device.is_cuda(), op, ": tensors must be on the CPU or a CUDA device, but are on ",
              device);
  TORCH_CHECK(TORCH_EXT_WITH_CUDA, op, ": cannot run on ", device,
              ", because torch_ext was built without CUDA: nvcc was missing, or TORCH_EXT_CUDA=0. "
              "Install the CUDA toolkit that matches torch, and in torch_ext's source folder run: "
              "TORCH_EXT_CUDA=1 pip install --no-build-isolation --no-cache-dir --no-deps "
              "--force-reinstall .");
}

#if TORCH_EXT_WITH_CUDA

namespace {

int attribute(cudaDeviceAttr which, c10::Device device) {
  int value = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, which, device.index()));
  return value;
}

}  // namespace

cuda::Stream current_stream(c10::Device device) {
  return c10::cuda::getCurrentCUDAStream(device.index());
}

int multiprocessor_count(c10::Device device) {
  return attribute(cudaDevAttrMultiProcessorCount, device);
}

int compute_capability(c10::Device device) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
         attribute(cudaDevAttrComputeCapabilityMinor, device);
}

void check_launch(cuda::Status status) {
  TORCH_CHECK(status != cudaErrorNoKernelImageForDevice,
              "torch_ext was not built for this GPU. Rebuild it on this machine, or with this "
              "GPU's compute capability in TORCH_CUDA_ARCH_LIST.");
  C10_CUDA_CHECK(static_cast<cudaError_t>(status));
}

#else  // check_supported lets no device through

int multiprocessor_count(c10::Device) {
  return 0;
}

int compute_capability(c10::Device) {
  return 0;
}

#endif

}  // namespace torch_ext::device
