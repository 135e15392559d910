// Sums, maxima and the softmax family. Threads share out whole results, so these do not depend on
// the number of threads.

#include "job/kinds/reductions.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>

#include "job/kinds/layers.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/reduction.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/reductions.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

struct Maximum {
  template <typename T>
  static constexpr T kIdentity =
      hwy::IsFloat<T>() ? -std::numeric_limits<T>::infinity() : std::numeric_limits<T>::lowest();

  // NaN wins, being the one value that differs from itself.
  template <typename Vector>
  static HWY_INLINE Vector Apply(Vector a, Vector b) {
    return hn::IfThenElse(hn::Eq(b, b), hn::IfThenElse(hn::Gt(b, a), b, a), b);
  }
};

// Reduces iterations [begin, end) of `loop`, whose inner stride is 1, to one vector. Halving the
// range keeps the rounding error of a long sum small.
template <typename Operation, typename T, typename Pointer>
hn::Vec<hn::ScalableTag<T>> ReduceRange(const StridedLoop<1>& loop, Pointer x, int64_t begin,
                                        int64_t end) {
  constexpr int64_t kBlock = 64 * kLanes<T>;
  constexpr T kIdentity = Operation::template kIdentity<T>;
  if (end - begin > kBlock) {
    const int64_t middle = begin + RoundUp((end - begin) / 2, kBlock);
    const auto first_half = ReduceRange<Operation, T>(loop, x, begin, middle);
    return Operation::Apply(first_half, ReduceRange<Operation, T>(loop, x, middle, end));
  }
  auto total = Splat(kIdentity);
  ForEachRun(loop, begin, end, [&](auto offsets, int64_t, int64_t length) {
    ForEachVector<T>(0, length, [&](auto lanes) {
      total = Operation::Apply(total, lanes.Fill(lanes.Load(x + offsets.of[0]), kIdentity));
    });
  });
  return total;
}

template <typename Operation, typename T, typename Pointer>
T ReduceAll(const StridedLoop<1>& loop, Pointer x) {
  std::array<T, kLanes<T>> lanes;
  hn::StoreU(ReduceRange<Operation, T>(loop, x, 0, loop.count), hn::ScalableTag<T>(), lanes.data());
  auto total = Splat(Operation::template kIdentity<T>);
  for (const T lane : lanes) total = Operation::Apply(total, Splat(lane));
  return hn::GetLane(total);
}

// Computes y[begin] to y[end].
template <typename Operation, typename T, typename Pointer>
void ReduceSome(const Reduction& plan, Pointer x, T* y, int64_t begin, int64_t end) {
  if (plan.reduced.count == 0) {
    std::fill(y + begin, y + end, Operation::template kIdentity<T>);
  } else if (plan.ReducesInnermost()) {
    for (int64_t i = begin; i < end; ++i) {
      y[i] = ReduceAll<Operation, T>(plan.reduced, x + plan.kept.At(i).of[0]);
    }
  } else {
    const StridedLoop<1> rows = plan.reduced;
    ForEachRun(plan.kept, begin, end, [&](auto offsets, int64_t first, int64_t length) {
      for (int64_t column = 0; column < length; column += kColumnTile) {
        const Pointer tile = x + offsets.of[0] + column;
        ReduceColumns<Operation>(
            0, rows.count, std::min(kColumnTile, length - column),
            [&](int64_t row, auto lanes) { return lanes.Load(tile + rows.At(row).of[0]); },
            y + first + column);
      }
    });
  }
}

template <typename Operation>
Body Reduce(const KernelSpec& spec) {
  const Reduction plan = PlanReduction(spec.inputs[0].shape, spec.op.As<ops::Reduce>().axes);
  return WithNumberType(spec.inputs[0].dtype, [&]<typename T>(T) -> Body {
    return [plan, float_operands = FloatOperands(spec)](const Launch& launch) {
      ParallelFor(plan.kept.count, plan.reduced.count, [&](int64_t begin, int64_t end) {
        if constexpr (std::is_floating_point_v<T>) {
          ReduceSome<Operation>(plan, float_operands.Input(launch, 0), launch.Output<T>(0), begin,
                                end);
        } else {
          ReduceSome<Operation>(plan, launch.Input<T>(0), launch.Output<T>(0), begin, end);
        }
      });
    };
  });
}

Body LogSumExp(const KernelSpec& spec) {
  const AxisSplit split = SplitAtLastAxis(spec.inputs[0].shape);
  return [split, float_operands = FloatOperands(spec)](const Launch& launch) {
    ParallelFor(split.outer, 2 * split.size, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        launch.Output<float>(0)[row] =
            LogSumExpOf(float_operands.Input(launch, 0) + row * split.size, split.size);
      }
    });
  };
}

void SoftmaxOfRow(const float* x, int64_t size, float* y) {
  const Floats largest = Splat(Largest(x, size));
  const double sum = SumOver(0, size, [&](auto lanes) {
    const Floats weight = Exponential(hn::Sub(lanes.Load(x), largest));
    lanes.Store(weight, y);
    return weight;
  });
  const Floats factor = Splat(static_cast<float>(1 / sum));
  ForEachVector(0, size, [&](auto lanes) { lanes.Store(hn::Mul(lanes.Load(y), factor), y); });
}

void SoftmaxOfColumns(const AxisSplit& split, const float* x, int64_t columns, float* y) {
  std::array<float, kColumnTile> largest;
  std::array<float, kColumnTile> sum;
  const auto input = [&](int64_t row, auto lanes) { return lanes.Load(x + row * split.inner); };
  const auto weight = [&](int64_t row, auto lanes) {
    const Floats value = Exponential(hn::Sub(input(row, lanes), lanes.Load(largest.data())));
    lanes.Store(value, y + row * split.inner);
    return value;
  };
  ReduceColumns<Maximum>(0, split.size, columns, input, largest.data());
  ReduceColumns<Addition>(0, split.size, columns, weight, sum.data());
  for (int64_t row = 0; row < split.size; ++row) {
    float* weights = y + row * split.inner;
    ForEachVector(0, columns, [&](auto lanes) {
      lanes.Store(hn::Div(lanes.Load(weights), lanes.Load(sum.data())), weights);
    });
  }
}

void SoftmaxGradientOfRow(const float* dy, const float* y, int64_t size, float* dx) {
  const Floats mean = Splat(static_cast<float>(
      SumOver(0, size, [=](auto lanes) { return hn::Mul(lanes.Load(dy), lanes.Load(y)); })));
  ForEachVector(0, size, [&](auto lanes) {
    lanes.Store(hn::Mul(lanes.Load(y), hn::Sub(lanes.Load(dy), mean)), dx);
  });
}

void SoftmaxGradientOfColumns(const AxisSplit& split, const float* dy, const float* y,
                              int64_t columns, float* dx) {
  std::array<float, kColumnTile> mean;
  const auto product = [&](int64_t row, auto lanes) {
    return hn::Mul(lanes.Load(dy + row * split.inner), lanes.Load(y + row * split.inner));
  };
  ReduceColumns<Addition>(0, split.size, columns, product, mean.data());
  for (int64_t at = 0; at < split.size * split.inner; at += split.inner) {
    ForEachVector(0, columns, [&](auto lanes) {
      const Floats centred = hn::Sub(lanes.Load(dy + at), lanes.Load(mean.data()));
      lanes.Store(hn::Mul(lanes.Load(y + at), centred), dx + at);
    });
  }
}

// Calls visit(offset, columns) for each tile of at most kColumnTile lines along the split's axis.
template <typename Visit>
void ParallelForEachTile(const AxisSplit& split, Visit visit) {
  const int64_t tiles = DivideRoundingUp(split.inner, kColumnTile);
  const int64_t cost = 2 * split.size * std::min(split.inner, kColumnTile);
  ParallelFor(split.outer * tiles, cost, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t column = tile % tiles * kColumnTile;
      visit(tile / tiles * split.size * split.inner + column,
            std::min(kColumnTile, split.inner - column));
    }
  });
}

Body Softmax(const KernelSpec& spec) {
  const AxisSplit split = SplitAtAxis(spec.inputs[0].shape, spec.op.As<ops::Axis>().axis);
  return [split](const Launch& launch) {
    ParallelForEachTile(split, [&](int64_t offset, int64_t columns) {
      const float* x = launch.Input<float>(0) + offset;
      float* y = launch.Output<float>(0) + offset;
      if (split.inner == 1) {
        SoftmaxOfRow(x, split.size, y);
      } else {
        SoftmaxOfColumns(split, x, columns, y);
      }
    });
  };
}

Body SoftmaxBackward(const KernelSpec& spec) {
  const AxisSplit split = SplitAtAxis(spec.inputs[0].shape, spec.op.As<ops::Axis>().axis);
  return [split](const Launch& launch) {
    ParallelForEachTile(split, [&](int64_t offset, int64_t columns) {
      const float* dy = launch.Input<float>(0) + offset;
      const float* y = launch.Input<float>(1) + offset;
      float* dx = launch.Output<float>(0) + offset;
      if (split.inner == 1) {
        SoftmaxGradientOfRow(dy, y, split.size, dx);
      } else {
        SoftmaxGradientOfColumns(split, dy, y, columns, dx);
      }
    });
  };
}

void AddKernels(KernelTable& table) {
  AddKernel(table, ops::kSum, Reduce<Addition>, {{kF32OrBF16 | kIntegers}, {kNumbers}});
  AddKernel(table, ops::kMax, Reduce<Maximum>, {{kNumbers}, {kNumbers}});
  AddKernel(table, ops::kLogSumExp, LogSumExp, {{kF32OrBF16}});
  AddKernel(table, ops::kSoftmax, Softmax);
  AddKernel(table, ops::kSoftmaxBackward, SoftmaxBackward);
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddReductionKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
