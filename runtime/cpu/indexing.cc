// Reads and writes at positions that are known only at run time.

#include "job/kinds/indexing.h"

#include <algorithm>
#include <cstring>

#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/reduction.h"

namespace troupe {
namespace {

AxisSplit Split(const KernelSpec& spec, const Operand& operand) {
  const auto* gather = spec.op.If<ops::Gather>();
  return SplitAtAxis(operand.shape,
                     gather != nullptr ? gather->axis : spec.op.As<ops::DynamicSlice>().axis);
}

// A kernel's last input, whose elements must lie between 0 and `highest`.
class Indices {
 public:
  Indices(const KernelSpec& spec, int64_t highest)
      : kernel_(spec.id),
        dtype_(spec.inputs.back().dtype),
        count_(ElementCount(spec.inputs.back().shape)),
        highest_(highest) {}

  void Check(const Launch& launch) const {
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t index = IntegerAt(launch.inputs.back(), dtype_, i);
      if (index < 0 || index > highest_) RecordFault(launch, kernel_, index);
    }
  }

  int64_t Clamped(const Launch& launch, int64_t i) const {
    return std::max<int64_t>(std::min(IntegerAt(launch.inputs.back(), dtype_, i), highest_), 0);
  }

 private:
  int64_t kernel_;
  DType dtype_;
  int64_t count_;
  int64_t highest_;
};

// A part of a tensor along one axis, as `rows` runs of bytes.
struct Window {
  int64_t rows;
  int64_t step_bytes;  // From one position along the axis to the next.
  int64_t whole_bytes;
  int64_t part_bytes;
  Indices start;

  int64_t Offset(const Launch& launch) const {
    start.Check(launch);
    return start.Clamped(launch, 0) * step_bytes;
  }
};

Window PlanWindow(const KernelSpec& spec, const Operand& part) {
  const AxisSplit whole = Split(spec, spec.inputs[0]);
  const int64_t length = Split(spec, part).size;
  const int64_t step = whole.inner * SizeOf(part.dtype);
  return {whole.outer, step, whole.size * step, length * step, Indices(spec, whole.size - length)};
}

void CopyRows(int64_t rows, int64_t bytes, const std::byte* from, int64_t from_stride,
              std::byte* to, int64_t to_stride) {
  if (bytes == 0) return;
  ParallelFor(rows, bytes / 4, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::memcpy(to + row * to_stride, from + row * from_stride, bytes);
    }
  });
}

Body DynamicSlice(const KernelSpec& spec) {
  return [window = PlanWindow(spec, spec.outputs[0])](const Launch& launch) {
    CopyRows(window.rows, window.part_bytes, launch.Input<std::byte>(0) + window.Offset(launch),
             window.whole_bytes, launch.Output<std::byte>(0), window.part_bytes);
  };
}

Body DynamicUpdate(const KernelSpec& spec) {
  return [window = PlanWindow(spec, spec.inputs[1])](const Launch& launch) {
    const auto* x = launch.Input<std::byte>(0);
    auto* y = launch.Output<std::byte>(0);
    const int64_t offset = window.Offset(launch);
    const int64_t whole = window.whole_bytes;
    if (x != y) CopyRows(window.rows, whole, x, whole, y, whole);
    CopyRows(window.rows, window.part_bytes, launch.Input<std::byte>(1), window.part_bytes,
             y + offset, whole);
  };
}

// Pairs the elements of a gather's result with those of its source.
struct Gathering {
  AxisSplit source;
  int64_t length;  // Of the result, along the axis.
  Indices indices;

  Gathering(const KernelSpec& spec, const Operand& x)
      : source(Split(spec, x)),
        length(Split(spec, spec.inputs[1]).size),
        indices(spec, source.size - 1) {}

  // Calls visit(index in the result, index in the source). Pairs that share a source come in order,
  // on one thread.
  template <typename Visit>
  void ForEachPair(const Launch& launch, Visit visit) const {
    indices.Check(launch);
    if (source.size == 0) return;
    ParallelFor(source.outer, 2 * length * source.inner, [&](int64_t begin, int64_t end) {
      int64_t at = begin * length * source.inner;
      for (int64_t outer = begin; outer < end; ++outer) {
        for (int64_t row = 0; row < length; ++row) {
          for (int64_t column = 0; column < source.inner; ++column, ++at) {
            visit(at, (outer * source.size + indices.Clamped(launch, at)) * source.inner + column);
          }
        }
      }
    });
  }
};

Body Gather(const KernelSpec& spec) {
  const Gathering gathering(spec, spec.inputs[0]);
  const int64_t count = ElementCount(spec.outputs[0].shape);
  return WithElementSize(SizeOf(spec.inputs[0].dtype), [&]<typename T>(T) -> Body {
    return [=](const Launch& launch) {
      const T* x = launch.Input<T>(0);
      T* y = launch.Output<T>(0);
      if (gathering.source.size == 0) std::fill_n(y, count, T{});
      gathering.ForEachPair(launch, [=](int64_t to, int64_t from) { y[to] = x[from]; });
    };
  });
}

template <typename T, bool kAdds>
Body ScatterOf(const KernelSpec& spec) {
  const Gathering gathering(spec, spec.outputs[0]);
  return [gathering, count = ElementCount(spec.outputs[0].shape)](const Launch& launch) {
    const T* x = launch.Input<T>(0);
    T* y = launch.Output<T>(0);
    std::fill_n(y, count, T{});
    gathering.ForEachPair(launch, [=](int64_t from, int64_t to) {
      y[to] = kAdds ? static_cast<T>(y[to] + x[from]) : x[from];
    });
  };
}

// Integers add as unsigned, so that they wrap.
Body GatherBackward(const KernelSpec& spec) {
  if (spec.inputs[0].dtype == DType::kF32) return ScatterOf<float, true>(spec);
  return spec.inputs[0].dtype == DType::kI32 ? ScatterOf<uint32_t, true>(spec)
                                             : ScatterOf<uint64_t, true>(spec);
}

Body Scatter(const KernelSpec& spec) {
  return WithElementSize(SizeOf(spec.inputs[0].dtype),
                         [&]<typename T>(T) { return ScatterOf<T, false>(spec); });
}

}  // namespace

void AddIndexingKernels(KernelTable& table) {
  AddKernel(table, ops::kDynamicSlice, DynamicSlice, {{kAnyDType, kIntegers}, {kAnyDType}});
  AddKernel(table, ops::kDynamicUpdate, DynamicUpdate,
            {{kAnyDType, kAnyDType, kIntegers}, {kAnyDType}});
  AddKernel(table, ops::kGather, Gather, {{kAnyDType, kIntegers}, {kAnyDType}});
  AddKernel(table, ops::kGatherBackward, GatherBackward, {{kNumbers, kIntegers}, {kNumbers}});
  AddKernel(table, ops::kScatter, Scatter, {{kAnyDType, kIntegers}, {kAnyDType}});
}

}  // namespace troupe
