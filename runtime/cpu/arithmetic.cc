// Elementwise arithmetic on integers, and sums over micro-batches. Vector instructions wrap on
// overflow.

#include "job/kinds/elementwise.h"
#include "job/kinds/step.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/broadcast.h"
#include "runtime/kernels/chain_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/arithmetic.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

struct Subtraction {
  template <typename Vector>
  static HWY_INLINE Vector Apply(Vector a, Vector b) {
    return hn::Sub(a, b);
  }
};

struct Multiplication {
  template <typename Vector>
  static HWY_INLINE Vector Apply(Vector a, Vector b) {
    return hn::Mul(a, b);
  }
};

template <typename Operation, typename T>
Body BinaryOf(const KernelSpec& spec) {
  return [loop = BroadcastLoop(spec)](const Launch& launch) {
    ParallelFor(loop.count, 1, [&](int64_t begin, int64_t end) {
      const bool a_repeats = loop.inner_stride(0) == 0;
      const bool b_repeats = loop.inner_stride(1) == 0;
      ForEachRun(loop, begin, end, [&](auto offsets, int64_t first, int64_t length) {
        const T* a = launch.Input<T>(0) + offsets.of[0];
        const T* b = launch.Input<T>(1) + offsets.of[1];
        T* y = launch.Output<T>(0) + first;
        ForEachVector<T>(0, length, [=](auto lanes) {
          lanes.Store(Operation::Apply(a_repeats ? Splat(*a) : lanes.Load(a),
                                       b_repeats ? Splat(*b) : lanes.Load(b)),
                      y);
        });
      });
    });
  };
}

template <typename T>
Body Negate(const KernelSpec& spec) {
  return [count = ElementCount(spec.outputs[0].shape)](const Launch& launch) {
    const T* x = launch.Input<T>(0);
    T* y = launch.Output<T>(0);
    ParallelForEachVector<T>(count, [=](auto lanes) { lanes.Store(hn::Neg(lanes.Load(x)), y); });
  };
}

template <typename T>
Body IntegerArithmetic(const KernelSpec& spec) {
  if (spec.op.Is(ops::kNeg)) return Negate<T>(spec);
  if (spec.op.Is(ops::kAdd)) return BinaryOf<Addition, T>(spec);
  return spec.op.Is(ops::kSub) ? BinaryOf<Subtraction, T>(spec) : BinaryOf<Multiplication, T>(spec);
}

KernelOrError NewIntegerFunction(const KernelSpec& spec) {
  if (!spec.op.Is(ops::kNeg, ops::kAdd, ops::kSub, ops::kMul)) return NewIntegerLogic(spec);
  return KernelFromBody(spec.outputs[0].dtype == DType::kI32 ? IntegerArithmetic<int32_t>(spec)
                                                             : IntegerArithmetic<int64_t>(spec));
}

Body Accumulate(const KernelSpec& spec) {
  const int64_t count = ElementCount(spec.outputs[0].shape);
  return WithNumberType(spec.outputs[0].dtype, [&]<typename T>(T) -> Body {
    return [count](const Launch& launch) {
      const T* x = launch.Input<T>(0);
      T* total = launch.Output<T>(0);
      const bool first = launch.counters->micro_batch == 0;
      ParallelForEachVector<T>(count, [=](auto lanes) {
        lanes.Store(first ? lanes.Load(x) : hn::Add(lanes.Load(total), lanes.Load(x)), total);
      });
    };
  });
}

void AddKernels(KernelTable& table) {
  AddChainKinds(table, NewChain, NewIntegerFunction);
  AddKernel(table, ops::kAccumulate, Accumulate, {{kNumbers}, {kNumbers}});
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddArithmeticKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
