#include "runtime/cuda/families.h"
#include "runtime/cuda/reducer.cuh"
#include "runtime/kernels/reduction.h"

namespace troupe::cuda {
namespace {

template <typename T>
struct StridedTerms {
  using Value = T;
  const T* data;
  Reduction geometry;

  __device__ T operator()(int64_t output, int64_t term) const {
    return data[geometry.kept.At(output).of[0] + geometry.reduced.At(term).of[0]];
  }
};

template <typename Combine, typename T>
std::unique_ptr<Kernel> NewReduction(const KernelSpec& spec) {
  const Reduction geometry = PlanReduction(spec.inputs[0].shape, spec.attributes.Integers("axes"));
  const Reducer<Combine, StridedTerms<T>> reducer(
      geometry.kept.count, geometry.reduced.count,
      geometry.ReducesInnermost() ? Adjacent::kTerms : Adjacent::kOutputs);
  return KernelFrom([=](const Launch& launch) {
    return reducer.Run(*launch.stream, launch.workspace, {launch.Input<T>(0), geometry},
                       launch.Output<T>(0));
  });
}

template <typename Combine, typename I32, typename I64>
KernelOrError NewNumberReduction(const KernelSpec& spec) {
  if (spec.inputs[0].dtype == DType::kI32) return NewReduction<Combine, I32>(spec);
  if (spec.inputs[0].dtype == DType::kI64) return NewReduction<Combine, I64>(spec);
  return NewReduction<Combine, float>(spec);
}

}  // namespace

void AddReductionKernels(KernelTable& table) {
  const OperandTypes numbers = {{kNumbers}, {kNumbers}};
  table.Add("sum", numbers, NewNumberReduction<Plus, uint32_t, uint64_t>);  // Unsigned sums wrap.
  table.Add("max", numbers, NewNumberReduction<Larger, int32_t, int64_t>);
}

}  // namespace troupe::cuda
