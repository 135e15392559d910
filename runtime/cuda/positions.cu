// The kinds that work out positions: sorting, and division of integers.

#include "job/kinds/elementwise.h"
#include "job/kinds/reductions.h"
#include "runtime/cuda/element_types.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/team.cuh"
#include "runtime/kernels/element_rules.h"

namespace troupe::cuda {
namespace {

// An element's place is the number of those before it. Counting stops once it has no place, so the
// top k of a line take about k comparisons an element, and a whole sort takes the line's length.
template <typename T>
__global__ void Argsort(int64_t elements, int64_t size, ops::Argsort sort, const T* __restrict__ x,
                        int64_t* __restrict__ y) {
  ForEachElement(elements, [&](int64_t i) {
    const int64_t position = i % size;
    int64_t place = 0;
    for (int64_t other = 0; other < size && place < sort.count; ++other) {
      if (SortsBefore(x + (i - position), other, position, sort.descending)) ++place;
    }
    if (place < sort.count) y[i / size * sort.count + place] = position;
  });
}

template <typename T>
KernelOrError NewArgsortOf(const KernelSpec& spec) {
  const GpuFunction argsort(Argsort<T>);
  const int64_t elements = ElementCount(spec.inputs[0].shape);
  const int64_t size = spec.inputs[0].shape.back();
  return KernelFrom([=, sort = spec.op.As<ops::Argsort>()](const Launch& launch) {
    return argsort.Start(*launch.stream, BlocksForElements(elements), elements, size, sort,
                         launch.Input<T>(0), launch.Output<int64_t>(0));
  });
}

KernelOrError NewArgsort(const KernelSpec& spec) {
  return WithNumberType(spec.inputs[0].dtype,
                        [&](auto zero) { return NewArgsortOf<decltype(zero)>(spec); });
}

template <typename T>
__global__ void Divide(int64_t count, const T* __restrict__ a, const T* __restrict__ b,
                       T* __restrict__ y) {
  ForEachElement(count, [&](int64_t i) { y[i] = b[i] == 0 ? 0 : FloorDivide(a[i], b[i]); });
}

// For one block, so that one thread writes the fault.
template <typename T>
__global__ void RecordZero(int64_t count, const T* __restrict__ divisors, int64_t kernel,
                           Fault* fault) {
  int64_t found = 0;
  for (int64_t i = ThreadIndex(); i < count; i += kBlockThreads) found |= divisors[i] == 0 ? 1 : 0;
  found = CombineThreads<Larger>(found, kBlockThreads - 1);
  if (ThreadIndex() == 0 && found != 0 && fault->kernel == 0) *fault = {kernel, 0};
}

template <typename T>
KernelOrError NewFloorDivideOf(const KernelSpec& spec) {
  const GpuFunction divide(Divide<T>);
  const GpuFunction check(RecordZero<T>);
  const int64_t count = ElementCount(spec.outputs[0].shape);
  return KernelFrom([=, id = spec.id](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(check.Start(*launch.stream, count == 0 ? 0 : 1, count,
                                       launch.Input<T>(1), id, launch.fault));
    return divide.Start(*launch.stream, BlocksForElements(count), count, launch.Input<T>(0),
                        launch.Input<T>(1), launch.Output<T>(0));
  });
}

KernelOrError NewFloorDivide(const KernelSpec& spec) {
  return spec.inputs[0].dtype == DType::kI32 ? NewFloorDivideOf<int32_t>(spec)
                                             : NewFloorDivideOf<int64_t>(spec);
}

}  // namespace

void AddPositionKernels(KernelTable& table) {
  table.Add(ops::kArgsort, {{kNumbers}, {Only(DType::kI64)}}, NewArgsort);
  table.Add(ops::kFloorDivide, {{kIntegers}, {kIntegers}}, NewFloorDivide);
}

}  // namespace troupe::cuda
