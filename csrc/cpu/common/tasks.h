// Work for the CPU's threads.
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

// Calls body(task) for each of `count`. Every thread has a first task of its own, which finds in
// its cache what it left there, and takes the next one when it is free.
template <class Body>
void run_tasks(int64_t count, Body body) {
  const int64_t threads = std::min(count, count_threads());
  if (threads <= 1) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
  // torch.set_flush_denormal reaches one thread only, and a result must not depend on whose it is.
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
