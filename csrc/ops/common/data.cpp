#include "ops/common/data.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/zeros.h>

namespace torch_ext {

void check_data(const Call& call, std::string_view name, const Tensor& tensor) {
  call.check(tensor.defined(), name, " must be a tensor, but is None");
  call.check(tensor.layout() == at::kStrided && !tensor.is_nested(), name,
             " must be an ordinary strided tensor, but is ", tensor.is_nested() ? "nested, " : "",
             tensor.layout());
  if (call.is_meta() || tensor.is_meta()) return;

  const auto check_kind = [&](bool condition, const char* kind) {
    call.check(condition, name, " must be a tensor that holds its data, but is ", kind);
  };
  check_kind(!tensor._is_zerotensor(), "a ZeroTensor");
  check_kind(tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Functionalize),
             "a wrapper without storage, as in torch.func's transforms");
  const c10::Storage& storage = tensor.storage();
  check_kind(storage.device_type() != at::kMeta, "a FakeTensor");
  if (tensor.numel() == 0) return;
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  call.check(storage.nbytes() >= needed, name, " must have a storage of ", needed,
             " bytes or more for its shape ", tensor.sizes(), ", but has one of ", storage.nbytes(),
             ": was it freed or resized?");
  check_kind(storage.data() != nullptr, "a subclass that wraps other tensors, such as a DTensor");
}

Tensor materialised(const Tensor& tensor) {
  return tensor._is_zerotensor() ? at::zeros(tensor.sizes(), tensor.options()) : tensor;
}

}  // namespace torch_ext
