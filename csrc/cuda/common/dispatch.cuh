// Dispatch from a run-time Dtype to a kernel's element type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "cuda/common/launch.h"
#include "params/rows.h"

namespace torch_ext::cuda {

// Calls start.operator()<T>(), which launches a kernel, and returns the launch's error code.
template <class Start>
Status dispatch(Dtype dtype, Start start) {
  switch (dtype) {
    case Dtype::Float16: start.template operator()<__half>(); break;
    case Dtype::BFloat16: start.template operator()<__nv_bfloat16>(); break;
    case Dtype::Float32: start.template operator()<float>(); break;
    case Dtype::Float64: start.template operator()<double>(); break;
    default: return cudaErrorInvalidValue;
  }
  return cudaGetLastError();
}

}  // namespace torch_ext::cuda
