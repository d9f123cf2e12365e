#include "ops/lstm/arguments.h"

#include "params/lstm.h"

namespace torch_ext {
namespace {

// Checks the weights, and fills in the sizes that they imply.
void check_weights(const Call& call, const LstmArguments& arguments, const char* list_name,
                   LstmSizes& sizes) {
  const std::vector<Tensor>& all = arguments.weights;
  const int64_t count = sizes.pseudo_layers(), each = std::ssize(all) / count;
  call.check(std::ssize(all) % count == 0 && each >= 2 && each <= 5, list_name,
             " must hold 2, 3, 4 or 5 tensors for each of ", count,
             " layers and directions, such as ", 4 * count, " with biases, but holds ", all.size());
  sizes.has_biases = each >= 4;
  sizes.has_projection = each % 2 == 1;

  const std::string first_name = c10::str("weight_hh_l0 in ", list_name);
  call.check_rank(first_name, all[1], 2, "[4 * hidden size, output size]");
  sizes.outputs = all[1].sym_size(1);
  sizes.units = sizes.has_projection ? all[1].sym_size(0) / int64_t{kLstmGates} : sizes.outputs;
  const SymInt gates = sizes.units * int64_t{kLstmGates};
  const std::string meaning = c10::str("for hidden size ", sizes.units, " and input of shape ",
                                       arguments.input.sym_sizes());
  for (int64_t pseudo_layer = 0; pseudo_layer < count; ++pseudo_layer) {
    const LstmWeights weights = sizes.weights_of(all, pseudo_layer);
    const int64_t layer = pseudo_layer / sizes.directions;
    const bool is_reverse = pseudo_layer % sizes.directions == 1;
    const std::string suffix =
        c10::str("_l", layer, is_reverse ? "_reverse" : "", " in ", list_name);
    const auto check = [&](const char* name, const Tensor& weight, Sizes expected) {
      call.check_tensor(name + suffix, weight, expected, meaning);
    };
    const SymInt inputs =
        layer == 0 ? arguments.input.sym_size(2) : sizes.outputs * sizes.directions;
    check("weight_hh", weights.hh, {gates, sizes.outputs});
    check("weight_ih", weights.ih, {gates, inputs});
    if (sizes.has_biases) check("bias_ih", weights.bias_ih, {gates});
    if (sizes.has_biases) check("bias_hh", weights.bias_hh, {gates});
    if (sizes.has_projection) check("weight_hr", weights.hr, {sizes.outputs, sizes.units});
  }
}

}  // namespace

LstmWeights LstmSizes::weights_of(const std::vector<Tensor>& all, int64_t pseudo_layer) const {
  const int64_t each = 2 + 2 * has_biases + has_projection;
  const Tensor* first = &all[pseudo_layer * each];
  return {.ih = first[0],
          .hh = first[1],
          .bias_ih = has_biases ? first[2] : Tensor(),
          .bias_hh = has_biases ? first[3] : Tensor(),
          .hr = has_projection ? first[each - 1] : Tensor()};
}

LstmSizes check_lstm_arguments(const Call& call, const LstmArguments& arguments,
                               const LstmNames& names) {
  call.check_rank("input", arguments.input, 3, "[steps, batch, features]");
  call.check(arguments.layers >= 1, "num_layers must be 1 or more, but is ", arguments.layers);
  LstmSizes sizes{.steps = arguments.input.sym_size(0),
                  .batch = arguments.input.sym_size(1),
                  .layers = arguments.layers,
                  .directions = arguments.is_bidirectional ? 2 : 1};
  check_weights(call, arguments, names.weights, sizes);

  const int64_t states = sizes.pseudo_layers();
  const char* layout = "layers * directions, batch, size";
  call.check_tensor(names.hidden, arguments.hidden, {states, sizes.batch, sizes.outputs}, layout);
  call.check_type_or_opmath(names.cell, arguments.cell);
  call.check_sizes(names.cell, arguments.cell, {states, sizes.batch, sizes.units}, layout);
  if (arguments.lengths.defined()) {
    call.check_indices(names.lengths, arguments.lengths);
    call.check_sizes(names.lengths, arguments.lengths, {sizes.batch}, "the batch of input");
  }
  return sizes;
}

}  // namespace torch_ext
