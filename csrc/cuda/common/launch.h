// What host code sees of the CUDA kernels: a struct and a stream in, an error code out.
#pragma once

struct CUstream_st;

namespace torch_ext::cuda {

using Stream = CUstream_st*;  // cudaStream_t
using Status = int;           // cudaError_t

// Each kernel file specialises this for its structs from params/.
template <class Params>
Status launch(const Params& params, Stream stream);

// The newest compiled target that a GPU can run, or 0. Both are 10 * major + minor.
int target_for(int compute_capability);

}  // namespace torch_ext::cuda
