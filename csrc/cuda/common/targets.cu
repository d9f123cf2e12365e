// Which of the compiled targets a GPU runs.
#include "cuda/common/launch.h"

namespace torch_ext::cuda {

int target_for(int compute_capability) {
  constexpr int kTargets[] = {__CUDA_ARCH_LIST__};  // rising
  int newest = 0;
  for (const int target : kTargets) {
    if (target / 10 <= compute_capability) newest = target / 10;
  }
  return newest;
}

}  // namespace torch_ext::cuda
