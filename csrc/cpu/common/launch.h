// What host code sees of the CPU kernels.
#pragma once

namespace torch_ext::cpu {

// Each kernel file specialises this for its structs from params/.
template <class Params>
void launch(const Params& params);

}  // namespace torch_ext::cpu
