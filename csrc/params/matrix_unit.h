#pragma once

namespace torch_ext {

// The instructions that a tensor-core kernel multiplies with.
enum class MatrixUnit { MmaSync, Wgmma };

}  // namespace torch_ext
