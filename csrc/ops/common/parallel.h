// Running independent parts of an op on the CPU's threads. Small GEMMs gain little from several
// threads, so each thread takes whole GEMMs, and keeps their operands in its own cache.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/common/call.h"

namespace torch_ext {

// Fewer multiplications than this are not worth waking another thread for.
constexpr int64_t kLeastParallelWork = 1 << 20;

// The elements of a matrix that one core's cache holds. A larger one is better split by BLAS.
constexpr int64_t kCoreMatrixSize = 1 << 18;

// The threads that `in_parallel` would use: 1 unless the call is on the CPU.
int64_t count_threads(const Call& call);

// Calls body(call, task) for each of `count` independent tasks, which start in order. Inside, ATen
// uses one thread, unless there is only one task. No tensor that a task allocates may outlive it.
void in_parallel(Call& call, int64_t count, c10::function_ref<void(Call&, int64_t)> body);

}  // namespace torch_ext
