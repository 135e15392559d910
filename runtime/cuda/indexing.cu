// The kinds that take positions from a tensor. An index out of range is clamped, so that every
// access is in bounds whatever the data.

#include <algorithm>

#include "job/kinds/indexing.h"
#include "runtime/cuda/element_types.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/ids.cuh"
#include "runtime/cuda/lines.cuh"

namespace troupe::cuda {
namespace {

// A part that differs from a whole tensor only in its length along the axis. It is either a run
// from one start, or has an index for each of its elements. Bind adds a launch's indices.
struct Selection {
  enum class By : uint8_t { kStart, kIndices };

  Lines whole;
  Lines part;
  By by;
  Ids indices;

  static int64_t AxisOf(const Op& op, By by) {
    return by == By::kStart ? op.As<ops::DynamicSlice>().axis : op.As<ops::Gather>().axis;
  }

  // The indices are the kernel's last input.
  Selection(const KernelSpec& spec, const Operand& whole, const Operand& part, By by)
      : whole(LinesOf(whole, AxisOf(spec.op, by))),
        part(LinesOf(part, AxisOf(spec.op, by))),
        by(by),
        indices{nullptr, spec.inputs.back().dtype} {}

  Selection Bind(const Launch& launch) const {
    Selection bound = *this;
    bound.indices.data = launch.inputs.back();
    return bound;
  }

  // Valid indices are below this.
  constexpr int64_t limit() const { return whole.size - (by == By::kStart ? part.size - 1 : 0); }
  // The elements of the part that have a place in the whole.
  constexpr int64_t elements() const { return whole.size == 0 ? 0 : part.count() * part.size; }

  // Where the part's element `i` lies in the whole.
  __device__ int64_t Place(int64_t i) const {
    const int64_t index = std::clamp<int64_t>(indices[by == By::kStart ? 0 : i], 0, limit() - 1);
    const int64_t position = index + (by == By::kStart ? i / part.inner % part.size : 0);
    return (i / part.inner / part.size * whole.size + position) * part.inner + i % part.inner;
  }
};

template <typename T>
__global__ void Read(Selection selection, const T* __restrict__ whole, T* __restrict__ part) {
  ForEachElement(selection.elements(), [&](int64_t i) { part[i] = whole[selection.Place(i)]; });
}

template <typename T>
__global__ void Write(Selection selection, const T* __restrict__ part, T* __restrict__ whole) {
  ForEachElement(selection.elements(), [&](int64_t i) { whole[selection.Place(i)] = part[i]; });
}

// Indices may repeat within a line. So each member of its team reads them all, and adds or writes
// in order those elements whose places it owns.
template <typename T, bool kAdds>
__global__ void ScatterLines(Teams teams, Selection selection, const T* __restrict__ part,
                             T* __restrict__ whole) {
  teams.ForEachTask([&](const Team& team) {
    if (team.spare) return;
    const int64_t stride = selection.part.inner;
    T* line = whole + selection.whole.At(team.task, 0);
    int64_t i = selection.part.At(team.task, 0);
#pragma unroll 4
    for (int64_t left = selection.part.size; left > 0; --left, i += stride) {
      const int64_t index = std::clamp<int64_t>(selection.indices[i], 0, selection.limit() - 1);
      if ((static_cast<int>(index) & (team.size - 1)) != team.member) continue;
      line[index * stride] = kAdds ? static_cast<T>(line[index * stride] + part[i]) : part[i];
    }
  });
}

int64_t BytesOf(const Operand& tensor) { return ElementCount(tensor.shape) * SizeOf(tensor.dtype); }

template <typename T>
KernelOrError NewReadOf(const KernelSpec& spec, Selection::By by) {
  const GpuFunction read(Read<T>);
  const Selection selection(spec, spec.inputs[0], spec.outputs[0], by);
  const IdCheck check(spec, 1, selection.limit());
  const int64_t zeroed_bytes = selection.elements() == 0 ? BytesOf(spec.outputs[0]) : 0;
  return KernelFrom([=](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(check.Run(launch));
    TROUPE_RETURN_IF_ERROR(FillWithZeros(*launch.stream, launch.outputs[0], zeroed_bytes));
    return read.Start(*launch.stream, BlocksForElements(selection.elements()),
                      selection.Bind(launch), launch.Input<T>(0), launch.Output<T>(0));
  });
}

template <Selection::By kBy>
KernelOrError NewRead(const KernelSpec& spec) {
  return WithBitsType(SizeOf(spec.outputs[0].dtype),
                      [&](auto bits) { return NewReadOf<decltype(bits)>(spec, kBy); });
}

template <typename T>
KernelOrError NewDynamicUpdateOf(const KernelSpec& spec) {
  const GpuFunction write(Write<T>);
  const Selection selection(spec, spec.inputs[0], spec.inputs[1], Selection::By::kStart);
  const IdCheck check(spec, 2, selection.limit());
  const int64_t bytes = BytesOf(spec.outputs[0]);
  return KernelFrom([=](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(check.Run(launch));
    // Does nothing when y is x.
    TROUPE_RETURN_IF_ERROR(launch.stream->Copy(launch.outputs[0], launch.inputs[0], bytes));
    return write.Start(*launch.stream, BlocksForElements(selection.elements()),
                       selection.Bind(launch), launch.Input<T>(1), launch.Output<T>(0));
  });
}

KernelOrError NewDynamicUpdate(const KernelSpec& spec) {
  return WithBitsType(SizeOf(spec.outputs[0].dtype),
                      [&](auto bits) { return NewDynamicUpdateOf<decltype(bits)>(spec); });
}

template <typename T, bool kAdds>
KernelOrError NewScatterOf(const KernelSpec& spec) {
  const GpuFunction scatter(ScatterLines<T, kAdds>);
  const Selection selection(spec, spec.outputs[0], spec.inputs[0], Selection::By::kIndices);
  const IdCheck check(spec, 1, selection.limit());
  const int64_t bytes = BytesOf(spec.outputs[0]);
  // Teams pay only where the lines alone are too few to fill the GPU.
  constexpr int64_t kManyLines = 1 << 16;
  const int64_t lines = selection.elements() == 0 ? 0 : selection.part.count();
  const Teams teams = Teams::ForColumns(lines, lines < kManyLines ? selection.part.size : 1);
  return KernelFrom([=](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(check.Run(launch));
    TROUPE_RETURN_IF_ERROR(FillWithZeros(*launch.stream, launch.outputs[0], bytes));
    return scatter.Start(*launch.stream, teams.blocks(), teams, selection.Bind(launch),
                         launch.Input<T>(0), launch.Output<T>(0));
  });
}

KernelOrError NewGatherBackward(const KernelSpec& spec) {
  return WithWrappingType(spec.outputs[0].dtype,
                          [&](auto zero) { return NewScatterOf<decltype(zero), true>(spec); });
}

KernelOrError NewScatter(const KernelSpec& spec) {
  return WithBitsType(SizeOf(spec.outputs[0].dtype),
                      [&](auto bits) { return NewScatterOf<decltype(bits), false>(spec); });
}

}  // namespace

void AddIndexingKernels(KernelTable& table) {
  const OperandTypes reading = {{kAnyDType, kIntegers}, {kAnyDType}};
  table.Add(ops::kDynamicSlice, reading, NewRead<Selection::By::kStart>);
  table.Add(ops::kDynamicUpdate, {{kAnyDType, kAnyDType, kIntegers}, {kAnyDType}},
            NewDynamicUpdate);
  table.Add(ops::kGather, reading, NewRead<Selection::By::kIndices>);
  table.Add(ops::kGatherBackward, {{kNumbers, kIntegers}, {kNumbers}}, NewGatherBackward);
  table.Add(ops::kScatter, reading, NewScatter);
}

}  // namespace troupe::cuda
