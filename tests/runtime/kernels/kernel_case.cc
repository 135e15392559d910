#include "tests/runtime/kernels/kernel_case.h"

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>
#include <variant>

#include "job/ops/serialize.h"

namespace troupe {

TestTensor TestTensor::Within(Shape whole, Shape position) const {
  TestTensor shard = *this;
  shard.logical_shape = std::move(whole);
  shard.start = std::move(position);
  return shard;
}

TestTensor Tensor(const Shape& shape, std::vector<double> values, DType dtype) {
  if (dtype == DType::kF32) {
    for (double& value : values) value = static_cast<float>(value);
  }
  return {{dtype, shape, Shape(shape.size(), 0), shape}, std::move(values)};
}

double RoundedToBF16(double value) {
  if (!std::isfinite(value) || value == 0) return value;
  const int last_place = std::max(std::ilogb(value), -126) - 7;
  return static_cast<float>(std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place));
}

KernelSpec KernelCase::Spec() const {
  return {
      op, {inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()}, kId, workspace_bytes};
}

std::string KernelCase::Name() const {
  std::string name = ToString(op);
  const auto describe = [&](const std::vector<TestTensor>& tensors) {
    for (const TestTensor& tensor : tensors) {
      absl::StrAppend(&name, " ", NameOf(tensor.dtype), ToString(tensor.shape));
      if (tensor.shape != tensor.logical_shape) absl::StrAppend(&name, "@", ToString(tensor.start));
    }
  };
  describe(inputs);
  name += " ->";
  describe(outputs);

  return absl::StrCat(name, " step=", step, " micro_batch=", micro_batch);
}

}  // namespace troupe
