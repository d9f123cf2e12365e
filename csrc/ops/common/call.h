// One call of an op: its argument checks, its allocations, and its tensors as kernels see them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>
#include <string_view>
#include <vector>

#include "ops/common/device.h"
#include "params/rows.h"

namespace torch_ext {

using at::ScalarType;
using at::Tensor;
using c10::SymInt;
using Sizes = c10::SymIntArrayRef;
using OptionalTensor = std::optional<Tensor>;  // in schemas; inside, absent means undefined

inline Tensor or_undefined(const OptionalTensor& tensor) {
  return tensor.value_or(Tensor());
}

constexpr ScalarType opmath_type(ScalarType type) {
  return type == at::kDouble ? at::kDouble : at::kFloat;
}

constexpr bool is_float(ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble;
}

// The kernels' name for `type`, which must be a float type or have a size of one byte.
Dtype kernel_type(ScalarType type);

// Evaluates a condition on sizes. If torch.compile cannot decide it from symbolic sizes, this
// returns true and the condition becomes a run-time assertion.
bool holds(const c10::SymBool& condition);

// Whether the environment variable `name` is "1". It is read anew at each call.
bool is_env_flag_set(const char* name);

// Prints a type as Python spells it, such as torch.float16.
struct Spelled {
  ScalarType type;
};
std::ostream& operator<<(std::ostream& stream, Spelled spelled);

class Call {
 public:
  // `first` sets the device, and the float type unless one is given. Until the call ends, that
  // device is current, and ATen neither autocasts nor records gradients.
  Call(const char* op, const char* first_name, const Tensor& first,
       std::optional<ScalarType> type = {});

  const char* const op;
  const c10::Device device;
  const ScalarType type, opmath;

  // With meta tensors an op stops once it has checked its arguments and allocated its results.
  bool is_meta() const { return device.is_meta(); }

  template <class... Parts>
  void check(bool condition, const Parts&... message) const {
    if (!condition) [[unlikely]] {
      fail(c10::str(message...));
    }
  }
  [[noreturn]] void fail(const std::string& message) const;

  void check_device(std::string_view name, const Tensor& tensor) const;
  // Each of these checks the device too. `meaning` explains the sizes, as in "[batch, keys]".
  void check_type(std::string_view name, const Tensor& tensor) const;
  void check_type_or_opmath(std::string_view name, const Tensor& tensor) const;
  void check_type(std::string_view name, const Tensor& tensor, ScalarType expected) const;
  void check_rank(std::string_view name, const Tensor& tensor, int64_t rank,
                  std::string_view meaning) const;
  void check_sizes(std::string_view name, const Tensor& tensor, Sizes expected,
                   std::string_view meaning) const;
  // Checks that the tensor has the call's device and type, and the given sizes.
  void check_tensor(std::string_view name, const Tensor& tensor, Sizes expected,
                    std::string_view meaning) const;
  // Checks that the tensor holds integers, and is on the call's device or the host.
  void check_indices(std::string_view name, const Tensor& tensor) const;

  Tensor empty(Sizes sizes) const { return empty(sizes, type); }
  Tensor empty(Sizes sizes, ScalarType element_type) const;

  // Describes a kernel's input. Its last `col_dims` dimensions make a row. A tensor whose strides
  // cannot be described that way is copied, and the copy lives as long as the call. Undefined
  // tensors give absent operands.
  ConstRows read(const Tensor& tensor, int64_t col_dims = 1);
  // Describes a kernel's output. That cannot be a copy, so has_rows must be true of it.
  static Rows write(const Tensor& tensor, int64_t col_dims = 1);
  static bool has_rows(const Tensor& tensor, int64_t col_dims);

  // The tensor's data, dense, aligned for any access and of `element_type`; copied if it is not.
  Tensor dense(const Tensor& tensor, ScalarType element_type);

  // Frees the copies made during its lifetime, so that a loop does not pile them up.
  class Scope {
   public:
    explicit Scope(Call& call) : copies_(call.copies_), count_(copies_.size()) {}
    ~Scope() { copies_.resize(count_); }

   private:
    std::vector<Tensor>& copies_;
    size_t count_;
  };

  template <class Params>
  void launch(const Params& params) const {
    if (params.rows > 0 && params.cols > 0) device::launch(device, params);
  }

  // Prints which kernel or fallback the call takes, and why, if TORCH_EXT_LOG=1.
  void log(std::string_view path, std::string_view reason = {}) const;

 private:
  const char* first_name_;
  c10::DeviceGuard device_guard_;
  c10::impl::ExcludeDispatchKeyGuard plain_aten_;
  std::vector<Tensor> copies_;
};

// The number of rows and columns of a tensor whose last `col_dims` dimensions make a row.
struct Extent {
  int64_t rows, cols;

  explicit Extent(const Tensor& tensor, int64_t col_dims = 1);
};

}  // namespace torch_ext
