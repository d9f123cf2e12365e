#include "ops/common/call.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/accumulate.h>

#include <cstdio>
#include <cstdlib>

#include "ops/common/data.h"

namespace torch_ext {
namespace {

// Coalesces the dimensions [first, end) where their strides allow. Empty if too many remain.
std::optional<RowLayout> merge(const Tensor& tensor, int64_t first, int64_t end) {
  RowLayout layout{.dims = 0};
  for (int64_t dim = end - 1; dim >= first; --dim) {
    const int64_t size = tensor.size(dim), stride = tensor.stride(dim);
    if (size == 1) continue;
    const int last = layout.dims - 1;
    if (last >= 0 && stride == layout.sizes[last] * layout.strides[last]) {
      layout.sizes[last] *= size;
    } else if (layout.dims == RowLayout::kMaxDims) {
      return {};
    } else {
      layout.sizes[layout.dims] = size;
      layout.strides[layout.dims++] = stride;
    }
  }
  // A single row, such as a bias, gets the stride 0, which broadcasts it to every row index.
  return layout.dims > 0 ? layout : RowLayout{.dims = 1, .sizes = {1}, .strides = {0}};
}

template <class Void>
std::optional<BasicRows<Void>> describe(const Tensor& tensor, Void* data, int64_t col_dims) {
  const Dtype dtype = kernel_type(tensor.scalar_type());
  if (tensor.numel() == 0) return BasicRows<Void>{.dtype = dtype};
  const int64_t row_dims = tensor.dim() - col_dims;
  const auto rows = merge(tensor, 0, row_dims), cols = merge(tensor, row_dims, tensor.dim());
  if (tensor.is_neg() || !rows || !cols || cols->dims > 1) return {};
  return BasicRows<Void>{.data = data,
                         .dtype = dtype,
                         .col_stride = cols->sizes[0] > 1 ? cols->strides[0] : 1,
                         .layout = *rows};
}

// Checks the device before the DeviceGuard is made, which would fail with a less useful message.
c10::Device supported_device(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), op, ": ", name, " must be a tensor, but is None");
  const c10::Device device = tensor.device();
  if (!device.is_cpu() && !device.is_meta()) device::check_supported(op, device);
  return device;
}

}  // namespace

Dtype kernel_type(ScalarType type) {
  switch (type) {
    case at::kHalf: return Dtype::Float16;
    case at::kBFloat16: return Dtype::BFloat16;
    case at::kFloat: return Dtype::Float32;
    case at::kDouble: return Dtype::Float64;
    default: TORCH_INTERNAL_ASSERT(c10::elementSize(type) == 1); return Dtype::Byte;
  }
}

bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

bool is_env_flag_set(const char* name) {
  const char* setting = std::getenv(name);
  return setting != nullptr && std::string_view(setting) == "1";
}

std::ostream& operator<<(std::ostream& stream, Spelled spelled) {
  return stream << "torch." << c10::getDtypeNames(spelled.type).first;
}

Call::Call(const char* op, const char* first_name, const Tensor& first,
           std::optional<ScalarType> type)
    : op(op),
      device(supported_device(op, first_name, first)),
      type(type.value_or(first.scalar_type())),
      opmath(opmath_type(this->type)),
      first_name_(first_name),
      device_guard_(device),
      plain_aten_(c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset) {
  check(is_float(this->type), type ? "dtype" : first_name,
        " must be float16, bfloat16, float32 or float64, but is ", Spelled{this->type});
  check_device(first_name, first);
  // Under FakeTensorMode our allocations would have no data. Only torch_ext.raw can get here in
  // that mode, because it bypasses the dispatcher.
  using namespace c10::impl;
  check(is_meta() || !TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE),
        "cannot run under a FakeTensorMode: trace torch_ext.functional instead");
}

void Call::fail(const std::string& message) const {
  TORCH_CHECK(false, op, ": ", message);
}

void Call::check_device(std::string_view name, const Tensor& tensor) const {
  check_data(*this, name, tensor);
  check(tensor.device() == device, name, " must be on ", device, ", as ", first_name_,
        " is, but is on ", tensor.device());
}

void Call::check_type(std::string_view name, const Tensor& tensor) const {
  check_device(name, tensor);
  check(tensor.scalar_type() == type, name, " must be ", Spelled{type}, ", as ", first_name_,
        " is, but is ", Spelled{tensor.scalar_type()});
}

void Call::check_type_or_opmath(std::string_view name, const Tensor& tensor) const {
  check_device(name, tensor);
  check(tensor.scalar_type() == type || tensor.scalar_type() == at::kFloat, name,
        " must be torch.float32 or have the type of ", first_name_, ", ", Spelled{type},
        ", but is ", Spelled{tensor.scalar_type()});
}

void Call::check_type(std::string_view name, const Tensor& tensor, ScalarType expected) const {
  check_device(name, tensor);
  check(tensor.scalar_type() == expected, name, " must be ", Spelled{expected}, ", but is ",
        Spelled{tensor.scalar_type()});
}

void Call::check_rank(std::string_view name, const Tensor& tensor, int64_t rank,
                      std::string_view meaning) const {
  check_data(*this, name, tensor);
  check(tensor.dim() == rank, name, " must have ", rank,
        rank == 1 ? " dimension, " : " dimensions, ", meaning, ", but has ", tensor.dim(),
        ": its shape is ", tensor.sym_sizes());
}

void Call::check_sizes(std::string_view name, const Tensor& tensor, Sizes expected,
                       std::string_view meaning) const {
  const Sizes actual = tensor.sym_sizes();
  const auto same = [](const SymInt& a, const SymInt& b) { return holds(a.sym_eq(b)); };
  check(std::ranges::equal(actual, expected, same), name, " must have shape ", expected, " (",
        meaning, "), but has shape ", actual);
}

void Call::check_tensor(std::string_view name, const Tensor& tensor, Sizes expected,
                        std::string_view meaning) const {
  check_type(name, tensor);
  check_sizes(name, tensor, expected, meaning);
}

void Call::check_indices(std::string_view name, const Tensor& tensor) const {
  check_data(*this, name, tensor);
  check(c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), name,
        " must hold integers, such as int32 or int64, but is ", Spelled{tensor.scalar_type()});
  check(tensor.is_cpu() || tensor.device() == device, name, " must be on the host or on ", device,
        ", but is on ", tensor.device());
}

Tensor Call::empty(Sizes sizes, ScalarType element_type) const {
  return at::empty_symint(sizes, at::TensorOptions(device).dtype(element_type));
}

ConstRows Call::read(const Tensor& tensor, int64_t col_dims) {
  if (!tensor.defined()) return {};
  if (const auto rows = describe(tensor, tensor.const_data_ptr(), col_dims)) return *rows;
  return read(dense(tensor, tensor.scalar_type()), col_dims);
}

Rows Call::write(const Tensor& tensor, int64_t col_dims) {
  if (!tensor.defined()) return {};
  return describe(tensor, tensor.mutable_data_ptr(), col_dims).value();
}

bool Call::has_rows(const Tensor& tensor, int64_t col_dims) {
  return describe<const void>(tensor, nullptr, col_dims).has_value();
}

Tensor Call::dense(const Tensor& tensor, ScalarType element_type) {
  if (!tensor.defined()) return tensor;
  const bool is_aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  if (tensor.device() == device && tensor.scalar_type() == element_type && is_aligned &&
      tensor.is_contiguous() && !tensor.is_neg()) {
    return tensor;
  }
  // An upload goes through a fresh, pageable host copy. A non-blocking copy from pageable memory
  // has read its source when it returns, so this is safe and does not synchronise.
  const bool is_upload = tensor.device() != device;
  const Tensor source = is_upload ? tensor.to(element_type, false, /*copy=*/true) : tensor;
  return copies_.emplace_back(empty(tensor.sym_sizes(), element_type).copy_(source, is_upload));
}

void Call::log(std::string_view path, std::string_view reason) const {
  if (!is_env_flag_set("TORCH_EXT_LOG")) return;
  const std::string line =
      c10::str("torch_ext: ", op, ": ", path, " on ", device, " in ", Spelled{type},
               reason.empty() ? "" : ", because ", reason, "\n");
  std::fputs(line.c_str(), stderr);
}

Extent::Extent(const Tensor& tensor, int64_t col_dims)
    : rows(c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - col_dims))),
      cols(c10::multiply_integers(tensor.sizes().slice(tensor.dim() - col_dims))) {}

}  // namespace torch_ext
