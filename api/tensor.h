#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "api/placement.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"

namespace troupe::api {

// A device makes a local tensor, a placement makes a global one, and neither means the CPU.
struct TensorOptions {
  DType dtype = DType::kF32;
  std::optional<Device> device;
  std::optional<Placement> placement;
  std::string sbp;  // One entry for each mesh axis, as in "S(0), B". Empty: B on all.
  bool requires_grad = false;
};

template <typename T>
concept Element =
    std::is_same_v<T, float> || std::is_same_v<T, int32_t> || std::is_same_v<T, int64_t>;

template <Element T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>     ? DType::kF32
                                  : std::is_same_v<T, int32_t> ? DType::kI32
                                                               : DType::kI64;

struct TensorState;

// A handle: copies are the same tensor. An op that fails gives a tensor that holds the error and
// has no axes, and an op on such a tensor passes the error on, so a whole model needs one check.
class [[nodiscard]] Tensor {
 public:
  // No tensor, as for a bias that is left out.
  Tensor() = default;

  bool defined() const { return state_ != nullptr; }
  bool ok() const { return status().ok(); }
  absl::Status status() const;
  bool is(const Tensor& other) const { return state_ == other.state_; }

  DType dtype() const;
  // Of the logical tensor, on every rank.
  const Shape& shape() const;
  int64_t dim() const { return std::ssize(shape()); }
  // A negative axis counts from the end. 0 for an axis that the tensor lacks.
  int64_t size(int64_t axis) const;
  int64_t numel() const { return ElementCount(shape()); }

  bool is_global() const { return placement().has_value(); }
  // Whether it was made while a graph was built, and so has no value.
  bool is_lazy() const;
  // Of a global tensor, that which holds this rank's shard.
  Device device() const;
  std::optional<Placement> placement() const;
  // Empty for a local tensor. A mesh axis of one rank is always B.
  std::string sbp() const;
  // For a new tensor on the same device or placement, as B.
  TensorOptions options() const { return options(dtype()); }
  TensorOptions options(DType dtype) const;

  // The same logical tensor elsewhere. With no SBP it keeps its own, as far as the new mesh allows.
  // A local tensor is taken as this rank's shard, as by from_local.
  Tensor to_global(const Placement& placement, std::string_view sbp = {}) const;
  Tensor to_global(std::string_view sbp) const;
  // A copy of this rank's shard, which outside the placement has shape [0]. Sends nothing.
  Tensor to_local() const;
  // The whole logical tensor as a local one. Every rank calls it, and every rank gets it.
  Tensor whole() const;
  // For a local tensor.
  Tensor to(Device device) const;

  // The elements of whole(), in row-major order, cast to T.
  template <Element T>
  absl::StatusOr<std::vector<T>> values() const {
    std::vector<T> values(numel());
    TROUPE_RETURN_IF_ERROR(Read(kDTypeOf<T>, values.data()));
    return values;
  }
  // The only element of whole().
  absl::StatusOr<double> item() const;
  // This rank's shard, in its device's memory. Null for a tensor that has no value.
  const void* data() const;

  // These two change the tensor for all who hold it, such as modules, optimisers and graphs.
  // `source` has the same shape and dtype. If it is local, every rank gives the same values.
  absl::Status assign(const Tensor& source) const;
  // Keeps the logical value. A local tensor's is that on the placement's first rank.
  absl::Status place(const Placement& placement, std::string_view sbp = {}) const;
  absl::Status place(Device device) const;

  bool requires_grad() const;
  // For an F32 tensor that no recorded op has made.
  absl::Status set_requires_grad(bool required) const;
  // Adds to the grad() of each such tensor that this one comes from, and frees what the ops kept.
  // `gradient` may be left out for a tensor of one element.
  absl::Status backward(const Tensor& gradient = {}) const;
  // Has this tensor's placement and SBP. Not defined before a backward().
  Tensor grad() const;
  void zero_grad() const;
  // The same value, through which no gradient flows.
  Tensor detach() const;

  // For the library.
  explicit Tensor(std::shared_ptr<TensorState> state) : state_(std::move(state)) {}
  const std::shared_ptr<TensorState>& state() const { return state_; }

 private:
  absl::Status Read(DType dtype, void* out) const;

  std::shared_ptr<TensorState> state_;
};

using Tensors = std::vector<Tensor>;

// Shows this rank's shard and where it lies. It sends nothing, so one rank may print alone.
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace troupe::api
