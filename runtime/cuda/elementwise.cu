// Constants, ranges, casts, sums over micro-batches, and the scalar functions of integers.

#include <limits>
#include <type_traits>

#include "job/kinds/elementwise.h"
#include "job/kinds/step.h"
#include "runtime/cuda/element_types.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/grid.cuh"
#include "runtime/cuda/scalar_functions.cuh"
#include "runtime/kernels/broadcast.h"
#include "runtime/kernels/chain_plan.h"
#include "runtime/kernels/float_pointer.h"

namespace troupe::cuda {
namespace {

template <typename T>
struct Constant {
  T value;
  __device__ T operator()() const { return value; }
};

template <typename Out>
struct CastTo {
  template <typename In>
  __host__ __device__ Out operator()(In x) const {
    if constexpr (std::is_same_v<Out, bool>) {
      return x != 0;
    } else if constexpr (std::is_floating_point_v<Out> ||
                         (std::is_integral_v<In> && sizeof(In) <= sizeof(Out))) {
      return static_cast<Out>(x);
    } else {
      using Limits = std::numeric_limits<Out>;
      if (x != x) return 0;
      if (x <= static_cast<In>(Limits::min())) return Limits::min();
      return x >= static_cast<In>(Limits::max()) ? Limits::max() : static_cast<Out>(x);
    }
  }
};

// Reads as many inputs as the operation takes.
template <typename Operation, typename Out, typename In>
__global__ void Map(Operation operation, int64_t count, const In* __restrict__ a,
                    const In* __restrict__ b, Out* __restrict__ y) {
  ForEachElement(count, [&](int64_t i) {
    if constexpr (std::is_invocable_v<Operation, In, In>) {
      y[i] = operation(a[i], b[i]);
    } else if constexpr (std::is_invocable_v<Operation, In>) {
      y[i] = operation(a[i]);
    } else {
      y[i] = operation();
    }
  });
}

template <typename Operation, typename Out, typename In>
__global__ void Broadcast(StridedLoop<2> loop, const In* __restrict__ a, const In* __restrict__ b,
                          Out* __restrict__ y) {
  ForEachElement(loop.count, [&](int64_t i) {
    const auto at = loop.At(i);
    y[i] = Operation()(a[at.of[0]], b[at.of[1]]);
  });
}

template <typename T>
__global__ void Choose(StridedLoop<3> loop, const bool* __restrict__ condition,
                       const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ y) {
  ForEachElement(loop.count, [&](int64_t i) {
    const auto at = loop.At(i);
    y[i] = condition[at.of[0]] ? a[at.of[1]] : b[at.of[2]];
  });
}

template <typename T>
__global__ void Count(int64_t count, int64_t first, double start, double step, T* __restrict__ y) {
  ForEachElement(
      count, [&](int64_t i) { y[i] = CastTo<T>()(start + step * static_cast<double>(first + i)); });
}

template <typename T>
__global__ void AddInto(int64_t count, const StepCounters* counters, const T* __restrict__ x,
                        T* __restrict__ total) {
  const bool first = counters->micro_batch == 0;
  ForEachElement(count, [&](int64_t i) { total[i] = first ? x[i] : total[i] + x[i]; });
}

// For inputs that have the output's shape.
template <typename Out, typename In = Out, typename Operation>
KernelOrError NewMap(const KernelSpec& spec, Operation operation) {
  const GpuFunction map(Map<Operation, Out, In>);
  const int64_t count = ElementCount(spec.outputs[0].shape);
  return KernelFrom([=](const Launch& launch) {
    const auto input = [&](size_t i) {
      return i < launch.inputs.size() ? launch.Input<In>(i) : nullptr;
    };
    return map.Start(*launch.stream, BlocksForElements(count), operation, count, input(0), input(1),
                     launch.Output<Out>(0));
  });
}

template <typename Operation, typename In>
KernelOrError NewBroadcast(const KernelSpec& spec) {
  using Out = decltype(Operation()(In(), In()));
  const GpuFunction function(Broadcast<Operation, Out, In>);
  return KernelFrom([=, loop = BroadcastLoop(spec)](const Launch& launch) {
    return function.Start(*launch.stream, BlocksForElements(loop.count), loop, launch.Input<In>(0),
                          launch.Input<In>(1), launch.Output<Out>(0));
  });
}

template <typename Make>
KernelOrError WithCastType(DType dtype, Make make) {
  return dtype == DType::kBool ? make(bool()) : WithNumberType(dtype, make);
}

template <typename Out>
KernelOrError NewCastTo(const KernelSpec& spec) {
  return WithCastType(spec.inputs[0].dtype,
                      [&](auto in) { return NewMap<Out, decltype(in)>(spec, CastTo<Out>()); });
}

KernelOrError NewCast(const KernelSpec& spec) {
  return WithCastType(spec.outputs[0].dtype,
                      [&](auto out) { return NewCastTo<decltype(out)>(spec); });
}

template <typename T>
KernelOrError NewFill(const KernelSpec& spec, T value) {
  return NewMap<T>(spec, Constant<T>{value});
}

KernelOrError NewConstant(const KernelSpec& spec) {
  const double value = spec.op.As<ops::Constant>().value;
  const DType dtype = spec.outputs[0].dtype;
  if (dtype == DType::kBF16) return NewFill(spec, ToBF16(static_cast<float>(value)));
  return WithCastType(dtype,
                      [&](auto out) { return NewFill(spec, CastTo<decltype(out)>()(value)); });
}

template <typename T>
KernelOrError NewWhereOf(const KernelSpec& spec) {
  const GpuFunction choose(Choose<T>);
  return KernelFrom([=, loop = BroadcastLoop<3>(spec)](const Launch& launch) {
    return choose.Start(*launch.stream, BlocksForElements(loop.count), loop, launch.Input<bool>(0),
                        launch.Input<T>(1), launch.Input<T>(2), launch.Output<T>(0));
  });
}

template <typename T>
KernelOrError NewIntegerFunctionOf(const KernelSpec& spec) {
  using Bits = std::make_unsigned_t<T>;  // Its arithmetic wraps.
  if (spec.op.Is(ops::kNeg)) return NewMap<Bits>(spec, scalar::Neg());
  if (spec.op.Is(ops::kAdd)) return NewBroadcast<scalar::Add, Bits>(spec);
  if (spec.op.Is(ops::kSub)) return NewBroadcast<scalar::Sub, Bits>(spec);
  if (spec.op.Is(ops::kMul)) return NewBroadcast<scalar::Mul, Bits>(spec);
  if (spec.op.Is(ops::kLess)) return NewBroadcast<scalar::Less, T>(spec);
  if (spec.op.Is(ops::kEqual)) return NewBroadcast<scalar::Equal, T>(spec);
  if (spec.op.Is(ops::kWhere)) return NewWhereOf<T>(spec);
  return Refusal("there is no CUDA kernel for integers");
}

KernelOrError NewIntegerFunction(const KernelSpec& spec) {
  return spec.inputs.back().dtype == DType::kI32 ? NewIntegerFunctionOf<int32_t>(spec)
                                                 : NewIntegerFunctionOf<int64_t>(spec);
}

template <typename T>
KernelOrError NewArangeOf(const KernelSpec& spec) {
  const GpuFunction function(Count<T>);
  const int64_t count = spec.outputs[0].shape[0];
  const int64_t first = spec.outputs[0].start[0];
  const double start = spec.op.As<ops::Arange>().start;
  const double step = spec.op.As<ops::Arange>().step;
  return KernelFrom([=](const Launch& launch) {
    return function.Start(*launch.stream, BlocksForElements(count), count, first, start, step,
                          launch.Output<T>(0));
  });
}

KernelOrError NewArange(const KernelSpec& spec) {
  return WithNumberType(spec.outputs[0].dtype,
                        [&](auto out) { return NewArangeOf<decltype(out)>(spec); });
}

template <typename T>
KernelOrError NewAccumulateOf(const KernelSpec& spec) {
  const GpuFunction add(AddInto<T>);
  const int64_t count = ElementCount(spec.outputs[0].shape);
  return KernelFrom([=](const Launch& launch) {
    return add.Start(*launch.stream, BlocksForElements(count), count, launch.counters,
                     launch.Input<T>(0), launch.Output<T>(0));
  });
}

KernelOrError NewAccumulate(const KernelSpec& spec) {
  return WithWrappingType(spec.inputs[0].dtype,
                          [&](auto in) { return NewAccumulateOf<decltype(in)>(spec); });
}

}  // namespace

void AddElementwiseKernels(KernelTable& table) {
  constexpr DTypeSet kCastable = kNumbers | Only(DType::kBool);
  const OperandTypes arithmetic = {{kNumbers}, {kNumbers}};
  table.Add(ops::kConstant, {.outputs = {kAnyDType}}, NewConstant);
  table.Add(ops::kArange, {.outputs = {kNumbers}}, NewArange);
  table.Add(ops::kCast, {{kCastable}, {kCastable}}, NewCast);
  AddChainKinds(table, NewChain, NewIntegerFunction);
  table.Add(ops::kAccumulate, arithmetic, NewAccumulate);
}

}  // namespace troupe::cuda
