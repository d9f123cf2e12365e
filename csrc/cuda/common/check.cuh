// Device-side assertions, for arguments whose values the host cannot read without a sync.
#pragma once

#include <cuda_runtime.h>

// <assert.h> hides this under NDEBUG, but these checks belong in every build.
extern "C" __host__ __device__ void __assert_fail(const char* message, const char* file,
                                                  unsigned line, const char* function) noexcept;

// A failure is a sticky error: the CUDA context cannot be used again.
#define TORCH_EXT_DEVICE_CHECK(condition, message)                    \
  do {                                                                \
    if (!(condition)) __assert_fail(message, __FILE__, __LINE__, ""); \
  } while (false)
