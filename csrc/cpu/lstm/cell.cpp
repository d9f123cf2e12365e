// The LSTM cell: c' = f * c + i * g and h' = o * tanh(c'), forward and backward, a sequence at a
// time. The opmath operands are the front file's own buffers, and dense. There is no padding here:
// on the CPU a ragged batch is packed first.
#include "params/lstm.h"

#include "cpu/common/functions.h"
#include "cpu/common/launch.h"
#include "cpu/common/rows.h"

namespace torch_ext::cpu {
namespace {

template <class W>
void forward(const LstmCellForward& params, int64_t first_row, int64_t end_row) {
  const int64_t cols = params.cols;
  const W* bias = static_cast<const W*>(params.bias.data);
  const ConstRows hidden{params.hidden.data, params.hidden.dtype, 1, params.hidden.layout};
  Writer<W> write_output(params.output, cols), write_hidden_before(params.hidden_before, cols);

  for (int64_t row = first_row; row < end_row; ++row) {
    const Segment segment{row, 0, cols};
    W* cell = params.cell.row<W>(row);
    if (params.cell_before) narrow(params.cell_before, segment, cell);
    write_hidden_before(segment, [&](W* before) { widen(hidden, segment, before); });

    W* gates = params.gates.row<W>(row);
    for (int gate = 0; gate < kLstmGates; ++gate) {
      W* sums = gates + gate * cols;
      for_each_vector<W>(cols, [=](auto at) {
        const Vec<W> z =
            bias != nullptr ? at.load(sums) + at.load(bias + gate * cols) : at.load(sums);
        at.store(sums, gate == kCandidate ? tanh(z) : sigmoid(z));
      });
    }
    write_output(segment, [&](W* output) {
      for_each_vector<W>(cols, [=](auto at) {
        const auto gate = [=](LstmGate index) { return at.load(gates + index * cols); };
        const Vec<W> c = gate(kForgetGate) * at.load(cell) + gate(kInputGate) * gate(kCandidate);
        at.store(cell, c);
        at.store(output, gate(kOutputGate) * tanh(c));
      });
      if (params.hidden) narrow(params.hidden, segment, output);
    });
  }
}

template <class W>
void backward(const LstmCellBackward& params, int64_t first_row, int64_t end_row) {
  const int64_t cols = params.cols;
  Reader<W> read_grad_output(params.grad_output, cols);
  Writer<W> write(params.grad_gates, kLstmGates * cols);

  for (int64_t row = first_row; row < end_row; ++row) {
    const Segment all_gates{row, 0, kLstmGates * cols};
    const W* gates = params.gates.row<const W>(row);
    const W* cell_before = params.cell_before.row<const W>(row);
    const W* grad_output = read_grad_output({row, 0, cols});
    W *grad_hidden = params.grad_hidden.row<W>(row), *grad_cell = params.grad_cell.row<W>(row);
    write(all_gates, [&](W* grad_gates) {
      for_each_vector<W>(cols, [=](auto at) {
        const auto gate = [=](LstmGate index) { return at.load(gates + index * cols); };
        const Vec<W> in = gate(kInputGate), forget = gate(kForgetGate);
        const Vec<W> candidate = gate(kCandidate), out = gate(kOutputGate);
        const Vec<W> squashed = tanh(forget * at.load(cell_before) + in * candidate), one(1);
        Vec<W> dh = at.load(grad_hidden);
        if (grad_output != nullptr) dh += at.load(grad_output);
        const Vec<W> dc = at.load(grad_cell) + dh * out * (one - squashed * squashed);

        const auto store = [=](LstmGate index, Vec<W> value) {
          at.store(grad_gates + index * cols, value);
        };
        store(kInputGate, dc * candidate * in * (one - in));
        store(kForgetGate, dc * at.load(cell_before) * forget * (one - forget));
        store(kCandidate, dc * in * (one - candidate * candidate));
        store(kOutputGate, dh * squashed * out * (one - out));
        at.store(grad_cell, dc * forget);
        at.store(grad_hidden, Vec<W>(0));
      });
    });
  }
}

// A unit costs about as much as this many elements of a simple kernel.
constexpr int64_t kUnitCost = 8;

}  // namespace

template <>
void launch(const LstmCellForward& params) {
  parallel_rows(params.rows, kUnitCost * params.cols, [&](int64_t first_row, int64_t end_row) {
    dispatch(params.output.dtype, [&]<class W> { forward<W>(params, first_row, end_row); });
  });
}

template <>
void launch(const LstmCellBackward& params) {
  parallel_rows(params.rows, kUnitCost * params.cols, [&](int64_t first_row, int64_t end_row) {
    dispatch(params.grad_gates.dtype, [&]<class W> { backward<W>(params, first_row, end_row); });
  });
}

}  // namespace torch_ext::cpu
