#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/device/kernel.h"

namespace troupe {

// An operand with its elements, as doubles whatever the dtype.
struct TestTensor : Operand {
  std::vector<double> values;

  // The same elements as a shard of a larger tensor.
  TestTensor Within(Shape whole, Shape position) const;
};

// A tensor that is its own logical tensor. An output that the kernel only writes has no values.
TestTensor Tensor(const Shape& shape, std::vector<double> values = {}, DType dtype = DType::kF32);
inline TestTensor Output(const Shape& shape, DType dtype = DType::kF32) {
  return Tensor(shape, {}, dtype);
}

// The nearest BF16, with ties to even.
double RoundedToBF16(double value);

struct KernelCase {
  Op op;
  std::vector<TestTensor> inputs;
  std::vector<TestTensor> outputs;

  int64_t step = 0;
  int64_t micro_batch = 0;
  Fault fault;  // Before the run.
  // The error allowed on top of a relative one, as a share of the output's largest finite value.
  // Results that cannot cancel need none.
  double slack = 5e-6;
  std::optional<int64_t> workspace_bytes;  // Unset: the device's.

  static constexpr int64_t kId = 7;

  KernelSpec Spec() const;
  // As in "add F32[2, 3] F32[3] -> F32[2, 3]", and the attributes.
  std::string Name() const;
};

}  // namespace troupe
