// The instructions that come from CCCL's cuda::ptx. The other files in this folder wrap what it
// lacks, or what it would compile to worse code.
//
// These are the single instructions' headers: all of <cuda/ptx> would add a second to each of
// nvcc's passes over a file.
#pragma once

#include <cuda/__ptx/instructions/cp_async_bulk.h>
#include <cuda/__ptx/instructions/cp_async_bulk_commit_group.h>
#include <cuda/__ptx/instructions/cp_async_bulk_tensor.h>
#include <cuda/__ptx/instructions/cp_async_bulk_wait_group.h>
#include <cuda/__ptx/instructions/fence.h>
#include <cuda/__ptx/instructions/mbarrier_arrive.h>
#include <cuda/__ptx/instructions/mbarrier_init.h>

namespace torch_ext::cuda {

// Within torch_ext, `cuda::ptx` names our own wrappers.
namespace cccl = ::cuda::ptx;

}  // namespace torch_ext::cuda
