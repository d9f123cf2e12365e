// The spin loop that every wait in our kernels is made of.
//
// TORCH_EXT_SPIN(attempt) is PTX that repeats `attempt` until that sets the predicate `is_done`.
// In a build with TORCH_EXT_TRAP_HANGS it traps after 13 to 17 seconds, so that one bad kernel does
// not use up a test run. Other builds have no limit: a debugger, or another process on the GPU, can
// hold up a correct kernel for any time.
//
// The loop is PTX so that nvcc sees no branch. As a C++ loop around CCCL's
// mbarrier_try_wait_parity, it costs attention backward 128 register moves at a head dimension of
// 128.
#pragma once

#ifdef TORCH_EXT_TRAP_HANGS
// The upper half of the nanosecond timer ticks every 4.3 seconds.
#define TORCH_EXT_SPIN(attempt)        \
  "{\n.reg .pred is_done, has_time;\n" \
  ".reg .u32 start, ticks;\n"          \
  "mov.u32 start, %%globaltimer_hi;\n" \
  "AGAIN:\n" attempt                   \
  "@is_done bra DONE;\n"               \
  "mov.u32 ticks, %%globaltimer_hi;\n" \
  "sub.u32 ticks, ticks, start;\n"     \
  "setp.lt.u32 has_time, ticks, 4;\n"  \
  "@has_time bra AGAIN;\n"             \
  "trap;\n"                            \
  "DONE:\n}"
#else
#define TORCH_EXT_SPIN(attempt) "{\n.reg .pred is_done;\nAGAIN:\n" attempt "@!is_done bra AGAIN;\n}"
#endif
