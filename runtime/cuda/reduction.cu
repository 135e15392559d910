#include <type_traits>

#include "job/kinds/reductions.h"
#include "runtime/cuda/columns.cuh"
#include "runtime/cuda/families.h"
#include "runtime/cuda/reducer.cuh"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/reduction.h"

namespace troupe::cuda {
namespace {

template <typename T>
struct StridedTerms {
  using Value = T;
  std::conditional_t<std::is_floating_point_v<T>, FloatPointer, const T*> data;
  Reduction geometry;

  __device__ T operator()(int64_t output, int64_t term) const {
    return data[geometry.kept.At(output).of[0] + geometry.reduced.At(term).of[0]];
  }
};

template <typename Combine, typename T>
std::unique_ptr<Kernel> NewReduction(const KernelSpec& spec) {
  const Reduction geometry = PlanReduction(spec.inputs[0].shape, spec.op.As<ops::Reduce>().axes);
  const Reducer<Combine, StridedTerms<T>> reducer(
      geometry.kept.count, geometry.reduced.count,
      geometry.ReducesInnermost() ? Adjacent::kTerms : Adjacent::kOutputs);
  return KernelFrom([=, float_operands = FloatOperands(spec)](const Launch& launch) {
    StridedTerms<T> terms = {.geometry = geometry};
    if constexpr (std::is_floating_point_v<T>) {
      terms.data = float_operands.Input(launch, 0);
    } else {
      terms.data = launch.Input<T>(0);
    }
    return reducer.Run(*launch.stream, launch.workspace, terms, launch.Output<T>(0));
  });
}

// A term is the sum of a packet.
struct RunTerms {
  using Value = float;
  FloatPointer data;
  Reduction geometry;

  __device__ float operator()(int64_t output, int64_t term) const {
    return SumOf(
        PacketOf(term, geometry.reduced.count).Load(data + geometry.kept.At(output).of[0]));
  }
};

__global__ void SumColumns(ColumnTiling tiling, FloatPointer x, SumTargets targets) {
  ForEachStrip(tiling, [&](const Strip& strip) {
    Packet sums;
    strip.ForEachRow([&](const Lanes& lanes) {
      const Packet values = lanes.Load(x);
      ForEachLane([&](int i) { sums.at[i] += values.at[i]; });
    });
    strip.StoreSums(sums, targets.of[0]);
  });
}

// Null unless it can read whole packets.
std::unique_ptr<Kernel> NewWideSum(const KernelSpec& spec) {
  const Reduction geometry = PlanReduction(spec.inputs[0].shape, spec.op.As<ops::Reduce>().axes);
  const FloatOperands operands(spec);
  if (const std::optional<ColumnTiling> tiling = ColumnTiling::Of(geometry)) {
    return KernelFrom(
        [=, sum = GpuFunction(SumColumns), columns = ColumnSums(*tiling)](const Launch& launch) {
          return columns.Run(launch, {{launch.Output<float>(0)}}, [&](const SumTargets& targets) {
            return sum.Start(*launch.stream, tiling->blocks(), *tiling, operands.Input(launch, 0),
                             targets);
          });
        });
  }
  if (!ReducesRuns(geometry)) return nullptr;
  const Reducer<Plus, RunTerms> reducer(
      geometry.kept.count, DivideRoundingUp(geometry.reduced.count, kPacket), Adjacent::kTerms);
  return KernelFrom([=](const Launch& launch) {
    return reducer.Run(*launch.stream, launch.workspace, {operands.Input(launch, 0), geometry},
                       launch.Output<float>(0));
  });
}

template <typename Combine, typename I32, typename I64>
KernelOrError NewNumberReduction(const KernelSpec& spec) {
  if (spec.inputs[0].dtype == DType::kI32) return NewReduction<Combine, I32>(spec);
  if (spec.inputs[0].dtype == DType::kI64) return NewReduction<Combine, I64>(spec);
  std::unique_ptr<Kernel> wide = spec.op.Is(ops::kSum) ? NewWideSum(spec) : nullptr;
  return wide != nullptr ? std::move(wide) : NewReduction<Combine, float>(spec);
}

}  // namespace

void AddReductionKernels(KernelTable& table) {
  // Unsigned sums wrap.
  table.Add(ops::kSum, {{kF32OrBF16 | kIntegers}, {kNumbers}},
            NewNumberReduction<Plus, uint32_t, uint64_t>);
  table.Add(ops::kMax, {{kNumbers}, {kNumbers}}, NewNumberReduction<Larger, int32_t, int64_t>);
}

}  // namespace troupe::cuda
