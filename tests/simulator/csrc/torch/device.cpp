// Takes the place of the product's csrc/ops/common/device.cpp.
#include "ops/common/device.h"

#include <c10/util/Exception.h>

#include <utility>

#include "runtime/runtime.h"

namespace torch_ext::device {

void check_supported(const char* op, c10::Device device) {
  TORCH_CHECK(device.is_privateuseone(), op, ": tensors must be on the CPU or sim, but got ",
              device, ". A process that has enabled the simulator cannot use a real GPU.");
}

cuda::Stream current_stream(c10::Device) {
  return sim::the_stream();
}

int multiprocessor_count(c10::Device) {
  return sim::setting("multiprocessors");
}

int compute_capability(c10::Device) {
  return sim::setting("capability");
}

void check_launch(cuda::Status status) {
  TORCH_CHECK(status == 0, "CUDA error ", status, ": ", std::exchange(sim::last_error(), {}));
}

}  // namespace torch_ext::device
