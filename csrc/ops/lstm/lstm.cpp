#include "ops/lstm/lstm.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/sum.h>

#include "ops/common/gemm.h"
#include "ops/common/registry.h"
#include "params/lstm.h"

namespace torch_ext {

// One block of bytes: the input of each layer but the first, each slot's history, forward's dropout
// rate and lengths if the passes are compared, and last the seeds of the dropout, if there was any.
// Its size depends on shapes alone, so it has room for padding.
class Lstm::Reserve {
 public:
  static SymInt size_without_seeds(const Lstm& lstm) {
    SymInt size = 0;
    for_each_section(
        lstm, [&](const SymInt& cols, ScalarType type) { size += capacity(lstm, cols, type); });
    return lstm.arguments_.compares_passes ? size + (lstm.batch_size_ + 1) * kWordBytes : size;
  }

  static int64_t size_of_seeds(const Lstm& lstm) {
    return (lstm.arguments_.layers - 1) * kWordBytes;
  }

  Reserve() = default;

  Reserve(const Lstm& lstm, const Tensor& bytes, int64_t rows) : layers_(lstm.arguments_.layers) {
    int64_t offset = 0;
    for_each_section(lstm, [&](const SymInt& symbolic_cols, ScalarType type) {
      const int64_t cols = symbolic_cols.expect_int();
      const int64_t used = offset + rows * cols * c10::elementSize(type);
      const int64_t end = offset + capacity(lstm, cols, type).expect_int();
      sections_.push_back(bytes.slice(0, offset, used).view(type).view({rows, cols}));
      if (used < end) gaps_.push_back(bytes.slice(0, used, end));
      offset = end;
    });
    const auto take_words = [&](int64_t count, ScalarType type) {
      offset += count * kWordBytes;
      return bytes.slice(0, offset - count * kWordBytes, offset).view(type);
    };
    if (lstm.arguments_.compares_passes) {
      rate = take_words(1, at::kDouble);
      lengths = take_words(lstm.batch_size_.expect_int(), at::kLong);
    }
    if (offset < bytes.numel()) seeds = take_words(layers_ - 1, at::kLong);
  }

  Tensor rate, lengths, seeds;

  explicit operator bool() const { return !sections_.empty(); }
  Tensor layer_input(int64_t layer) const { return sections_[layer - 1]; }

  LstmHistory history(int64_t slot) const {
    const Tensor* first = &sections_[layers_ - 1 + 4 * slot];
    return {first[0], first[1], first[2], first[3].size(1) > 0 ? first[3] : Tensor()};
  }

  void clear_gaps() const {
    for (const Tensor& gap : gaps_) gap.zero_();
  }

 private:
  static constexpr int64_t kWordBytes = 8;

  // Rows come in eights, which aligns every section to 16 bytes.
  static SymInt capacity(const Lstm& lstm, const SymInt& cols, ScalarType type) {
    return (lstm.steps_ * lstm.batch_size_ + 7) / 8 * 8 * cols *
           static_cast<int64_t>(c10::elementSize(type));
  }

  template <class Visit>
  static void for_each_section(const Lstm& lstm, Visit visit) {
    const int64_t layers = lstm.arguments_.layers;
    for (int64_t layer = 1; layer < layers; ++layer)
      visit(lstm.outputs_ * lstm.directions_, lstm.call_.type);
    for (int64_t slot = 0; slot < layers * lstm.directions_; ++slot) {
      visit(lstm.units_ * int64_t{kLstmGates}, lstm.call_.opmath);
      visit(lstm.units_, lstm.call_.opmath);
      visit(lstm.outputs_, lstm.call_.type);
      visit(lstm.has_projection_ ? lstm.units_ : SymInt(0), lstm.call_.type);
    }
  }

  int64_t layers_ = 0;
  std::vector<Tensor> sections_, gaps_;
};

Lstm::Lstm(Call& call, LstmArguments arguments, const LstmNames& names)
    : call_(call),
      arguments_(std::move(arguments)),
      names_(names),
      directions_(arguments_.is_bidirectional ? 2 : 1) {
  call.check_rank("input", arguments_.input, 3, "[steps, batch, features]");
  call.check(arguments_.layers >= 1, "num_layers must be 1 or more, but is ", arguments_.layers);
  steps_ = arguments_.input.sym_size(0);
  batch_size_ = arguments_.input.sym_size(1);
  check_weights();

  const int64_t slots = arguments_.layers * directions_;
  const char* layout = "layers * directions, batch, size";
  call.check_tensor(names.hidden, arguments_.hidden, {slots, batch_size_, outputs_}, layout);
  call.check_type_or_opmath(names.cell, arguments_.cell);
  call.check_sizes(names.cell, arguments_.cell, {slots, batch_size_, units_}, layout);
  if (arguments_.lengths.defined()) {
    call.check_indices(names.lengths, arguments_.lengths);
    call.check_sizes(names.lengths, arguments_.lengths, {batch_size_}, "the batch of input");
  }
}

void Lstm::check_weights() {
  const std::vector<Tensor>& all = arguments_.weights;
  const int64_t slots = arguments_.layers * directions_, each = std::ssize(all) / slots;
  call_.check(std::ssize(all) % slots == 0 && each >= 2 && each <= 5, names_.weights,
              " must hold 2, 3, 4 or 5 tensors for each of ", slots,
              " layers and directions, such as ", 4 * slots, " with biases, but holds ",
              all.size());
  has_biases_ = each >= 4;
  has_projection_ = each % 2 == 1;

  const std::string first_name = c10::str("weight_hh_l0 in ", names_.weights);
  call_.check_rank(first_name, all[1], 2, "[4 * hidden size, output size]");
  outputs_ = all[1].sym_size(1);
  units_ = has_projection_ ? all[1].sym_size(0) / int64_t{kLstmGates} : outputs_;
  const SymInt gates = units_ * int64_t{kLstmGates};
  const std::string meaning =
      c10::str("for hidden size ", units_, " and input of shape ", arguments_.input.sym_sizes());
  for (int64_t slot = 0; slot < slots; ++slot) {
    const Weights weights = weights_of(all, slot);
    const std::string suffix =
        c10::str("_l", slot / directions_, slot % directions_ == 1 ? "_reverse" : "", " in ",
                 names_.weights);
    const auto check = [&](const char* name, const Tensor& weight, Sizes sizes) {
      call_.check_tensor(name + suffix, weight, sizes, meaning);
    };
    const SymInt inputs =
        slot < directions_ ? arguments_.input.sym_size(2) : outputs_ * directions_;
    check("weight_hh", weights.hh, {gates, outputs_});
    check("weight_ih", weights.ih, {gates, inputs});
    if (has_biases_) check("bias_ih", weights.bias_ih, {gates});
    if (has_biases_) check("bias_hh", weights.bias_hh, {gates});
    if (has_projection_) check("weight_hr", weights.hr, {outputs_, units_});
  }
}

Lstm::Weights Lstm::weights_of(const std::vector<Tensor>& all, int64_t slot) const {
  const int64_t each = 2 + 2 * has_biases_ + has_projection_;
  const Tensor* first = &all[slot * each];
  return {first[0], first[1], has_biases_ ? first[2] : Tensor(), has_biases_ ? first[3] : Tensor(),
          has_projection_ ? first[each - 1] : Tensor()};
}

// On the call's device. Without lengths, every sequence has all the steps.
Tensor Lstm::every_length() const {
  return arguments_.lengths.defined()
             ? call_.dense(arguments_.lengths, at::kLong)
             : call_.empty({batch_size_}, at::kLong).fill_(steps_.expect_int());
}

void Lstm::check_same_as_forward(const Reserve& reserve) const {
  const double p = arguments_.dropout.p;
  const bool dropped = reserve.seeds.defined();
  const char* must = " must be the same as in the forward pass";
  call_.check(!dropped || p > 0, names_.dropout, must, ", which applied dropout, but is 0");
  if (!arguments_.compares_passes) return;

  // As a tensor, a rate is rounded to fp32.
  const Tensor is_same_rate = reserve.rate.to(at::kFloat).eq(static_cast<float>(p));
  const Tensor lengths = every_length(), is_same_length = lengths.eq(reserve.lengths);
  if (!call_.device.is_cpu()) {  // the host must not wait for the device
    if (dropped) at::_assert_async(is_same_rate, c10::str(call_.op, ": ", names_.dropout, must));
    at::_assert_async(is_same_length.all(), c10::str(call_.op, ": ", names_.lengths, must));
    return;
  }
  call_.check(!dropped || is_same_rate.item<bool>(), names_.dropout, must, ", ",
              reserve.rate.item<double>(), ", but is ", p);
  if (is_same_length.all().item<bool>()) return;
  const auto i = is_same_length.to(at::kByte).argmin().item<int64_t>();
  call_.fail(c10::str(names_.lengths, must, ", where sequence ", i, " had ",
                      reserve.lengths[i].item<int64_t>(), " steps, but ",
                      arguments_.lengths.defined() ? "gives it " : "is None, which gives it ",
                      lengths[i].item<int64_t>()));
}

// The mask goes by position in the padded batch, so that it is the same on every device.
Tensor Lstm::drop(const LstmBatch& batch, const DropoutSource& dropout, const Tensor& rows) const {
  if (!dropout) return rows;
  const Tensor padded = batch.to_padded(rows);
  dropout_add(call_, dropout, padded, {}, padded);
  return batch.to_rows(padded);
}

void Lstm::forward_layer(const LstmBatch& batch, const Reserve& reserve, int64_t layer,
                         const Tensor& input, const Tensor& hidden, const Tensor& cell,
                         const Tensor& output) const {
  const int64_t outputs = outputs_.expect_int();
  std::vector<LstmDirection> directions;
  for (int64_t direction = 0; direction < directions_; ++direction) {
    const int64_t slot = layer * directions_ + direction;
    const Weights weights = weights_of(arguments_.weights, slot);
    const LstmHistory history =
        reserve ? reserve.history(slot)
                : LstmHistory{call_.empty({batch.rows(), weights.ih.size(0)}, call_.opmath)};
    gemm_into(history.gates, input, weights.ih.t());
    directions.push_back({weights.hh, weights.hr, weights.bias_ih, weights.bias_hh, history,
                          hidden[slot], cell[slot],
                          output.narrow(1, direction * outputs, outputs)});
  }
  recur(call_, batch, directions);
}

LstmResults Lstm::forward(bool keeps_reserve) const {
  const auto& [input, first_hidden, first_cell, weights, lengths, layers, _, dropout,
               compares_passes] = arguments_;
  const SymInt width = outputs_ * directions_;
  const SymInt reserve_size = keeps_reserve ? Reserve::size_without_seeds(*this) +
                                                  (dropout ? Reserve::size_of_seeds(*this) : 0)
                                            : SymInt(0);
  const Tensor bytes = call_.empty({reserve_size}, at::kByte);
  if (call_.is_meta()) {
    return {call_.empty({steps_, batch_size_, width}), call_.empty(first_hidden.sym_sizes()),
            call_.empty(first_cell.sym_sizes(), first_cell.scalar_type()), bytes};
  }

  const LstmBatch batch(call_, names_.lengths, lengths, input.size(0), input.size(1));
  const Reserve reserve = keeps_reserve ? Reserve(*this, bytes, batch.rows()) : Reserve();
  reserve.clear_gaps();
  if (reserve.seeds.defined()) reserve.seeds.copy_(dropout.seeds);
  if (reserve && compares_passes) {
    reserve.rate.fill_(dropout.p);
    reserve.lengths.copy_(every_length());
  }

  const Tensor hidden = batch.sort(first_hidden, call_.type),
               cell = batch.sort(first_cell, call_.opmath);
  Tensor rows = batch.to_rows(input);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool is_last = layer + 1 == layers;
    const Tensor output =
        reserve && !is_last ? reserve.layer_input(layer + 1) : call_.empty({batch.rows(), width});
    forward_layer(batch, reserve, layer, rows, hidden, cell, output);
    rows = is_last || !dropout ? output : output.copy_(drop(batch, dropout.use(layer), output));
  }
  return {batch.to_padded(rows), batch.unsort(hidden, call_.type),
          batch.unsort(cell, first_cell.scalar_type()), bytes};
}

// Fills the layer's part of `grads`, whose states are opmath and sorted. Returns the input's
// gradient.
Tensor Lstm::backward_layer(const LstmBatch& batch, const Reserve& reserve, int64_t layer,
                            const Tensor& input, const Tensor& grad_output,
                            const LstmGradients& grads, bool wants_input_grad) const {
  const int64_t outputs = outputs_.expect_int(), gates = kLstmGates * units_.expect_int();
  std::vector<LstmDirectionGradients> directions;
  for (int64_t direction = 0; direction < directions_; ++direction) {
    const int64_t slot = layer * directions_ + direction;
    const Weights weights = weights_of(arguments_.weights, slot);
    directions.push_back({weights.hh, weights.hr, reserve.history(slot),
                          grad_output.narrow(1, direction * outputs, outputs), grads.hidden[slot],
                          grads.cell[slot], call_.empty({batch.rows(), gates}),
                          has_projection_ ? call_.empty({batch.rows(), outputs}) : Tensor()});
  }
  recur_backward(call_, batch, directions);

  Tensor grad_input;
  for (int64_t direction = 0; direction < directions_; ++direction) {
    const int64_t slot = layer * directions_ + direction;
    const LstmDirectionGradients& done = directions[direction];
    Weights grad = weights_of(grads.weights, slot);
    const Tensor grad_gates = done.grad_gates.to(gemm_operand_type(call_.device, call_.type));
    gemm_into(grad.ih, grad_gates.t(), input);
    gemm_into(grad.hh, grad_gates.t(), done.history.hidden_before);
    if (has_projection_) gemm_into(grad.hr, done.grad_projected.t(), done.history.unprojected);
    if (has_biases_) grad.bias_hh.copy_(at::sum_out(grad.bias_ih, done.grad_gates, 0));
    if (!wants_input_grad) continue;
    const Tensor weight = weights_of(arguments_.weights, slot).ih;
    if (direction == 0) {
      grad_input = gemm(directions_ == 1 ? call_.type : call_.opmath, grad_gates, weight);
    } else {
      gemm_into(grad_input, grad_gates, weight, grad_input);
    }
  }
  return wants_input_grad ? grad_input.to(call_.type) : grad_input;
}

LstmGradients Lstm::backward(const Tensor& bytes, const std::array<Tensor, 3>& given,
                             const std::array<const char*, 3>& names, bool wants_input_grad) const {
  const auto& [input, first_hidden, first_cell, weights, lengths, layers, _, no_seeds,
               compares_passes] = arguments_;
  const auto& [grad_output, grad_hidden, grad_cell] = given;
  call_.check_tensor(names[0], grad_output, {steps_, batch_size_, outputs_ * directions_},
                     "that of the output");
  call_.check_tensor(names[1], grad_hidden, first_hidden.sym_sizes(), "that of the hidden state");
  call_.check_type_or_opmath(names[2], grad_cell);
  call_.check_sizes(names[2], grad_cell, first_cell.sym_sizes(), "that of the cell state");
  call_.check_type("reserve", bytes, at::kByte);

  LstmGradients grads;
  for (const Tensor& weight : weights) grads.weights.push_back(call_.empty(weight.sym_sizes()));
  if (call_.is_meta()) {
    return {wants_input_grad ? call_.empty(input.sym_sizes()) : Tensor(),
            call_.empty(first_hidden.sym_sizes()),
            call_.empty(first_cell.sym_sizes(), first_cell.scalar_type()), grads.weights};
  }
  const int64_t size = Reserve::size_without_seeds(*this).expect_int();
  call_.check(
      bytes.dim() == 1 &&
          (bytes.numel() == size || bytes.numel() == size + Reserve::size_of_seeds(*this)),
      "reserve must come from a forward pass in training with these arguments, and have shape [",
      size, "], but has shape ", bytes.sizes());

  const LstmBatch batch(call_, names_.lengths, lengths, input.size(0), input.size(1));
  const Reserve reserve(*this, call_.dense(bytes, at::kByte), batch.rows());
  check_same_as_forward(reserve);
  const DropoutSource dropout{no_seeds.p, reserve.seeds};
  grads.hidden = batch.sort(grad_hidden, call_.opmath);
  grads.cell = batch.sort(grad_cell, call_.opmath);
  Tensor rows = batch.to_rows(grad_output);
  for (int64_t layer = layers - 1; layer > 0; --layer) {
    rows = backward_layer(batch, reserve, layer, reserve.layer_input(layer), rows, grads, true);
    rows = drop(batch, dropout.use(layer - 1), rows);
  }
  // The weight gradient multiplies the padding by zero, which does not rid it of a NaN.
  rows = backward_layer(batch, reserve, 0, batch.to_rows_without_padding(input), rows, grads,
                        wants_input_grad);
  return {wants_input_grad ? batch.to_padded(rows) : rows, batch.unsort(grads.hidden, call_.type),
          batch.unsort(grads.cell, first_cell.scalar_type()), grads.weights};
}

namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> lstm_forward(const Tensor& input, const Tensor& hidden,
                                                        const Tensor& cell, at::TensorList weights,
                                                        const OptionalTensor& lengths,
                                                        int64_t layers, bool is_bidirectional,
                                                        double p, const OptionalTensor& seeds,
                                                        bool keeps_reserve) {
  Call call("lstm", "input", input);
  const DropoutSource dropout = check_dropout(call, "dropout", p, or_undefined(seeds), layers - 1);
  const Lstm lstm(call,
                  {input, hidden, cell, weights.vec(), or_undefined(lengths), layers,
                   is_bidirectional, dropout},
                  {});
  const LstmResults results = lstm.forward(keeps_reserve);
  return {results.output, results.hidden, results.cell, results.reserve};
}

// The gradients of the hidden state, the cell state and the weights, and last the input's if
// wanted.
std::vector<Tensor> lstm_backward(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                                  at::TensorList weights, const OptionalTensor& lengths,
                                  int64_t layers, bool is_bidirectional, double p,
                                  const Tensor& reserve, const Tensor& grad_output,
                                  const Tensor& grad_hidden, const Tensor& grad_cell,
                                  bool wants_input_grad) {
  Call call("lstm", "input", input);
  const DropoutSource dropout = check_dropout(call, "dropout", p);
  const Lstm lstm(call,
                  {input, hidden, cell, weights.vec(), or_undefined(lengths), layers,
                   is_bidirectional, dropout},
                  {});
  const LstmGradients grads =
      lstm.backward(reserve, {grad_output, grad_hidden, grad_cell},
                    {"grad_output", "grad_h_n", "grad_c_n"}, wants_input_grad);
  std::vector results{grads.hidden, grads.cell};
  results.insert(results.end(), grads.weights.begin(), grads.weights.end());
  if (wants_input_grad) results.push_back(grads.input);
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string arguments =
      "Tensor input, Tensor h_0, Tensor c_0, Tensor[] weights, Tensor? lengths, int num_layers, "
      "bool bidirectional, float dropout";
  define_with_host_overload<lstm_forward>(
      library, "lstm_forward(" + arguments +
                   ", Tensor? keys, bool keeps_reserve) -> (Tensor, Tensor, Tensor, Tensor)");
  define_with_host_overload<lstm_backward>(
      library, "lstm_backward(" + arguments +
                   ", Tensor reserve, Tensor grad_output, Tensor grad_h_n, "
                   "Tensor grad_c_n, bool wants_input_grad) -> Tensor[]");
}

}  // namespace torch_ext
