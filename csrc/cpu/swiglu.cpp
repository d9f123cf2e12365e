// SwiGLU: out = input * silu(gate), in one pass over segments of rows.
#include "kernels/swiglu.h"

#include "cpu/functions.h"
#include "cpu/launch.h"
#include "cpu/prefetch.h"

namespace torch_ext::cpu {
namespace {

// A result that no cache would keep goes straight to memory, which saves reading each line first.
// Backward, with two results, measured slower that way.
constexpr size_t kStreamedBytes = 16 << 20;

template <class T, class W = Wide<T>>
[[gnu::flatten]] void forward(const SwigluForward& params, const Segments& segments) {
  Reader<T> read_input(params.input, segments.capacity());
  Reader<T> read_gate(params.gate, segments.capacity());
  Writer<T> write(params.out, segments.capacity());
  const Prefetcher operands(params.cols, params.input, params.gate);
  const Prefetcher results(params.cols, params.out);
  const bool is_large =
      !needs_buffer<W>(params.out) && params.rows * params.cols * sizeof(W) >= kStreamedBytes;
  for (const Segment segment : segments) {
    const T *input = read_input(segment), *gate = read_gate(segment);
    const auto prefetch = operands.after(segment);
    const auto prefetch_out = results.after(segment);
    write(segment, [&](T* out) {
      const bool streams = is_large && reinterpret_cast<uintptr_t>(out) % sizeof(Vec<W>) == 0;
      for_each_vector<W>(segment.count, [&](auto at) {
        prefetch(at);
        const Vec<W> result = at.load(input) * Sigmoid<W>(at.load(gate)).times_x();
        if constexpr (std::is_same_v<T, W>) {
          if (streams) return at.stream(out, result);
        }
        prefetch_out(at);
        at.store(out, result);
      });
    });
  }
  finish_streaming();
}

template <class T, class W = Wide<T>>
[[gnu::flatten]] void backward(const SwigluBackward& params, const Segments& segments) {
  Reader<T> read_grad(params.grad_out, segments.capacity());
  Reader<T> read_input(params.input, segments.capacity());
  Reader<T> read_gate(params.gate, segments.capacity());
  Writer<T> write_grad_input(params.grad_input, segments.capacity());
  Writer<T> write_grad_gate(params.grad_gate, segments.capacity());
  const Prefetcher prefetcher(params.cols, params.grad_out, params.input, params.gate,
                              params.grad_input, params.grad_gate);
  for (const Segment segment : segments) {
    const T *grad = read_grad(segment), *input = read_input(segment), *gate = read_gate(segment);
    const auto prefetch = prefetcher.after(segment);
    write_grad_input(segment, [&](T* grad_input) {
      write_grad_gate(segment, [&](T* grad_gate) {
        // The small factors meet first, so that nothing overflows unless the result does.
        for_each_vector<W>(segment.count, [&](auto at) {
          prefetch(at);
          const Vec<W> g = at.load(gate), dy = at.load(grad);
          const Sigmoid<W> sigmoid(g);
          const Vec<W> silu = g * sigmoid.value();
          at.store(grad_input, dy * silu);
          at.store(grad_gate,
                   dy * (sigmoid.value() + silu * sigmoid.complement()) * at.load(input));
        });
      });
    });
  }
}

}  // namespace

template <>
void launch(const SwigluForward& params) {
  Segments::parallel(params.rows, params.cols, [&](const Segments& segments) {
    dispatch_keeping_bfloat16(params.out.dtype, [&]<class T> { forward<T>(params, segments); });
  });
}

template <>
void launch(const SwigluBackward& params) {
  Segments::parallel(params.rows, params.cols, [&](const Segments& segments) {
    dispatch_keeping_bfloat16(params.input.dtype, [&]<class T> { backward<T>(params, segments); });
  });
}

}  // namespace torch_ext::cpu
