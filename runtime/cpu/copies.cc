// The one kernel behind every kind that moves data.

#include <cstring>
#include <utility>

#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/strided_copy.h"

namespace troupe {
namespace {

// T is any type of the elements' size.
template <typename T>
void CopyElements(const StridedCopy& copy, const Launch& launch) {
  const T* input = launch.Input<T>(copy.from.operand) + copy.from.OffsetAt(launch.counters);
  T* output = launch.Output<T>(copy.to.operand) + copy.to.OffsetAt(launch.counters);
  ParallelFor(copy.loop.count, 1, [&](int64_t begin, int64_t end) {
    const int64_t from_stride = copy.loop.inner_stride(StridedCopy::kFrom);
    const int64_t to_stride = copy.loop.inner_stride(StridedCopy::kTo);
    ForEachRun(copy.loop, begin, end, [=](auto offsets, int64_t, int64_t length) {
      const T* from = input + offsets.of[StridedCopy::kFrom];
      T* to = output + offsets.of[StridedCopy::kTo];
      if (from_stride == 1 && to_stride == 1) {
        std::memcpy(to, from, length * sizeof(T));
      } else {
        for (int64_t i = 0; i < length; ++i) to[i * to_stride] = from[i * from_stride];
      }
    });
  });
}

void RunCopies(const CopyPlan& plan, const Launch& launch) {
  for (size_t i = 0; i < plan.zeroed_bytes.size(); ++i) {
    ParallelFor(plan.zeroed_bytes[i], 1, [&](int64_t begin, int64_t end) {
      std::memset(launch.Output<std::byte>(i) + begin, 0, end - begin);
    });
  }
  for (const StridedCopy& copy : plan.copies) {
    WithElementSize(copy.element_bytes, [&]<typename T>(T) { CopyElements<T>(copy, launch); });
  }
}

}  // namespace

void AddCopyKernels(KernelTable& table) {
  AddCopyKinds(table, [](CopyPlan plan) -> KernelOrError {
    return KernelFromBody(
        [plan = std::move(plan)](const Launch& launch) { RunCopies(plan, launch); });
  });
}

}  // namespace troupe
