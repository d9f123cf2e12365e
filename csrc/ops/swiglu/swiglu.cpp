// The SwiGLU ops: input * silu(gate), from two tensors or from one that packs [gate, input].
#include "params/swiglu.h"

#include "ops/common/call.h"
#include "ops/common/overlap.h"
#include "ops/common/registry.h"

namespace torch_ext {
namespace {

// The most trailing dimensions that coalesce into a row in all of `tensors`. Dense tensors become a
// single row, whatever their shape.
int64_t common_col_dims(std::initializer_list<std::reference_wrapper<const Tensor>> tensors) {
  int64_t dims = tensors.begin()->get().dim();
  const auto has_rows = [&](const Tensor& tensor) { return Call::has_rows(tensor, dims); };
  while (dims > 1 && !std::ranges::all_of(tensors, has_rows)) --dims;
  return dims;
}

void forward(Call& call, const Tensor& input, const Tensor& gate, const Tensor& out) {
  if (call.is_meta()) return;
  const int64_t dims = common_col_dims({input, gate, out});
  if (!Call::has_rows(out, dims)) {
    const Tensor dense = call.empty(out.sym_sizes());
    forward(call, input, gate, dense);
    out.copy_(dense);
    return;
  }
  call.log("row kernel");
  const auto [rows, cols] = Extent(input, dims);
  call.launch(SwigluForward{.rows = rows,
                            .cols = cols,
                            .input = call.read(input, dims),
                            .gate = call.read(gate, dims),
                            .out = Call::write(out, dims)});
}

void backward(Call& call, const Tensor& grad_out, const Tensor& input, const Tensor& gate,
              const Tensor& grad_input, const Tensor& grad_gate) {
  if (call.is_meta()) return;
  call.log("row kernel, backward");
  const int64_t dims = common_col_dims({grad_out, input, gate, grad_input});
  const auto [rows, cols] = Extent(input, dims);
  call.launch(SwigluBackward{.rows = rows,
                             .cols = cols,
                             .grad_out = call.read(grad_out, dims),
                             .input = call.read(input, dims),
                             .gate = call.read(gate, dims),
                             .grad_input = Call::write(grad_input, dims),
                             .grad_gate = Call::write(grad_gate, dims)});
}

struct Halves {
  Tensor gate, input;

  Halves(const Call& call, const Tensor& x) {
    call.check(x.dim() > 0 && holds((x.sym_size(-1) % 2).sym_eq(0)),
               "x must have an even last dimension, the gate and then the input, but has shape ",
               x.sym_sizes());
    const SymInt width = x.sym_size(-1) / 2;
    gate = x.narrow_symint(-1, 0, width);
    input = x.narrow_symint(-1, width, width);
  }
};

Tensor swiglu_packed_forward(const Tensor& x) {
  Call call("swiglu_packed", "x", x);
  const Halves halves(call, x);
  const Tensor out = call.empty(halves.gate.sym_sizes());
  forward(call, halves.input, halves.gate, out);
  return out;
}

Tensor swiglu_packed_backward(const Tensor& grad_out, const Tensor& x) {
  Call call("swiglu_packed", "x", x);
  const Halves halves(call, x);
  call.check_tensor("grad_out", grad_out, halves.gate.sym_sizes(), "half of x");
  const Tensor grad_x = call.empty(x.sym_sizes());
  const Halves grads(call, grad_x);
  backward(call, grad_out, halves.input, halves.gate, grads.input, grads.gate);
  return grad_x;
}

Tensor swiglu_forward(const Tensor& input, const Tensor& gate) {
  Call call("swiglu", "input", input);
  call.check_tensor("gate", gate, input.sym_sizes(), "that of input");
  const Tensor out = call.empty(input.sym_sizes());
  forward(call, input, gate, out);
  return out;
}

void swiglu_forward_out(const Tensor& input, const Tensor& gate, const Tensor& out) {
  Call call("swiglu", "input", input);
  call.check_tensor("gate", gate, input.sym_sizes(), "that of input");
  call.check_tensor("out", out, input.sym_sizes(), "that of input");
  if (call.is_meta()) return;
  call.check(!overlaps_itself(View::of(out)), "out must not overlap itself, but has shape ",
             out.sizes(), " with strides ", out.strides());
  for (const auto& [name, operand] : {std::pair{"input", &input}, std::pair{"gate", &gate}}) {
    call.check(!overlap_partly(View::of(out), View::of(*operand)), "out must be exactly ", name,
               " or share no memory with it, but the two overlap in part");
  }
  out.unsafeGetTensorImpl()->bump_version();
  forward(call, input, gate, out);
}

std::tuple<Tensor, Tensor> swiglu_backward(const Tensor& grad_out, const Tensor& input,
                                           const Tensor& gate) {
  Call call("swiglu", "input", input);
  call.check_tensor("gate", gate, input.sym_sizes(), "that of input");
  call.check_tensor("grad_out", grad_out, input.sym_sizes(), "that of input");
  const Tensor grad_input = call.empty(input.sym_sizes()),
               grad_gate = call.empty(input.sym_sizes());
  backward(call, grad_out, input, gate, grad_input, grad_gate);
  return {grad_input, grad_gate};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define<swiglu_forward>(library, "swiglu_forward(Tensor input, Tensor gate) -> Tensor");
  define<swiglu_forward_out>(library,
                             "swiglu_forward_out(Tensor input, Tensor gate, Tensor(a!) out) -> ()");
  define<swiglu_backward>(
      library, "swiglu_backward(Tensor grad_out, Tensor input, Tensor gate) -> (Tensor, Tensor)");
  define<swiglu_packed_forward>(library, "swiglu_packed_forward(Tensor x) -> Tensor");
  define<swiglu_packed_backward>(library,
                                 "swiglu_packed_backward(Tensor grad_out, Tensor x) -> Tensor");
}

}  // namespace torch_ext
