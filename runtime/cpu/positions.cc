// The kinds that work out positions: sorting, and division of integers.

#include <algorithm>
#include <numeric>

#include "job/kinds/elementwise.h"
#include "job/kinds/reductions.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/element_rules.h"

namespace troupe {
namespace {

// The result is a heap of the best positions so far, so no other memory is needed.
template <typename T>
void SortLine(const T* line, int64_t size, bool descending, std::span<int64_t> best) {
  const auto before = [&](int64_t i, int64_t j) { return SortsBefore(line, i, j, descending); };
  std::iota(best.begin(), best.end(), 0);
  std::ranges::make_heap(best, before);
  for (int64_t position = std::ssize(best); position < size; ++position) {
    if (!before(position, best.front())) continue;
    std::ranges::pop_heap(best, before);
    best.back() = position;
    std::ranges::push_heap(best, before);
  }
  std::ranges::sort_heap(best, before);
}

Body Argsort(const KernelSpec& spec) {
  const ops::Argsort sort = spec.op.As<ops::Argsort>();
  const int64_t size = spec.inputs[0].shape.back();
  const int64_t lines = sort.count == 0 ? 0 : ElementCount(spec.outputs[0].shape) / sort.count;
  return WithNumberType(spec.inputs[0].dtype, [=]<typename T>(T) -> Body {
    return [=](const Launch& launch) {
      ParallelFor(lines, 8 * size, [&](int64_t begin, int64_t end) {
        for (int64_t line = begin; line < end; ++line) {
          SortLine(launch.Input<T>(0) + line * size, size, sort.descending,
                   std::span(launch.Output<int64_t>(0) + line * sort.count, sort.count));
        }
      });
    };
  });
}

template <typename T>
Body FloorDivision(const KernelSpec& spec) {
  return [count = ElementCount(spec.outputs[0].shape), id = spec.id](const Launch& launch) {
    for (int64_t i = 0; i < count; ++i) {
      const T divisor = launch.Input<T>(1)[i];
      if (divisor == 0) RecordFault(launch, id, 0);
      launch.Output<T>(0)[i] = divisor == 0 ? 0 : FloorDivide(launch.Input<T>(0)[i], divisor);
    }
  };
}

Body AnyFloorDivision(const KernelSpec& spec) {
  return spec.inputs[0].dtype == DType::kI32 ? FloorDivision<int32_t>(spec)
                                             : FloorDivision<int64_t>(spec);
}

}  // namespace

void AddPositionKernels(KernelTable& table) {
  AddKernel(table, ops::kArgsort, Argsort, {{kNumbers}, {Only(DType::kI64)}});
  AddKernel(table, ops::kFloorDivide, AnyFloorDivision, {{kIntegers}, {kIntegers}});
}

}  // namespace troupe
