// The arguments of the SwiGLU kernels.
#pragma once

#include "params/rows.h"

namespace torch_ext {

// out = input * silu(gate). `out` may alias `input` or `gate`, element for element.
struct SwigluForward {
  int64_t rows, cols;
  ConstRows input, gate;
  Rows out;
};

struct SwigluBackward {
  int64_t rows, cols;
  ConstRows grad_out, input, gate;
  Rows grad_input, grad_gate;
};

}  // namespace torch_ext
