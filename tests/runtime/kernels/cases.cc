#include "tests/runtime/kernels/cases.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "tests/runtime/kernels/case_list.h"

namespace troupe {

KernelCase& CaseList::Add(Op op, std::vector<TestTensor> inputs, std::vector<TestTensor> outputs) {
  return cases_.emplace_back(KernelCase{std::move(op), std::move(inputs), std::move(outputs)});
}

TestTensor CaseList::Floats(const Shape& shape, double low, double high) {
  std::vector<double> values(ElementCount(shape));
  for (double& value : values) {
    value = low + (high - low) * 0x1p-64 * static_cast<double>(random_());
  }
  return Tensor(shape, std::move(values));
}

TestTensor CaseList::Integers(const Shape& shape, DType dtype, int64_t low, int64_t high) {
  std::vector<double> values(ElementCount(shape));
  for (double& value : values) {
    value = static_cast<double>(low + static_cast<int64_t>(random_() % (high - low)));
  }
  return Tensor(shape, std::move(values), dtype);
}

TestTensor CaseList::Values(const Shape& shape, DType dtype) {
  if (dtype == DType::kF32) return Floats(shape);
  return dtype == DType::kBool ? Integers(shape, dtype, 0, 2) : Integers(shape, dtype, -99, 100);
}

std::vector<KernelCase> KernelCases() {
  CaseList cases;
  AddMovementCases(cases);
  AddElementwiseCases(cases);
  AddReductionCases(cases);
  AddLayerCases(cases);
  AddLossCases(cases);
  AddTrainingCases(cases);
  AddIndexingCases(cases);
  AddImageCases(cases);
  std::vector<KernelCase> all = cases.Take();
  std::ranges::move(FusedCases(all), std::back_inserter(all));
  std::ranges::move(BF16Cases(all), std::back_inserter(all));
  return all;
}

}  // namespace troupe
