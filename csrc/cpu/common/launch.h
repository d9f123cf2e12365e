// What the front files see of the CPU kernels.
#pragma once

namespace torch_ext::cpu {

// Each kernel file specialises this for its structs from kernels/.
template <class Params>
void launch(const Params& params);

}  // namespace torch_ext::cpu
