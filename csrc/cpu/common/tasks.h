// A parallel loop over tasks, with dynamic scheduling, on ATen's threads.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <cfenv>

namespace torch_ext::cpu {

inline int64_t count_threads() {
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

// Calls body(task) for each task below `count`. Thread i starts with task i, so that repeated calls
// find their data in the same core's cache. The other tasks go to whichever thread is free.
template <class Body>
void run_tasks(int64_t count, Body body) {
  const int64_t threads = std::min(count, count_threads());
  if (threads <= 1) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
  // torch.set_flush_denormal affects only its calling thread. Every worker adopts the caller's
  // floating-point environment, so that a result does not depend on which thread computed it.
  std::fenv_t of_caller;
  std::fegetenv(&of_caller);
  std::atomic<int64_t> next = threads;
  at::parallel_for(0, threads, 1, [&](int64_t first, int64_t end) {
    std::fenv_t own;
    std::fegetenv(&own);
    const auto restore = c10::make_scope_exit([&] { std::fesetenv(&own); });
    std::fesetenv(&of_caller);
    for (int64_t task = first; task < end; ++task) body(task);
    for (int64_t task = next++; task < count; task = next++) body(task);
  });
}

}  // namespace torch_ext::cpu
