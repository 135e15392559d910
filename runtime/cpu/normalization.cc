// Layer norm, and RMS norm, which is layer norm that takes the mean to be zero.

#include <algorithm>
#include <cmath>

#include "job/kinds/layers.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/norm_operands.h"
#include "runtime/kernels/reduction.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/normalization.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

// The mean of term(lanes) over a row.
template <typename Term>
HWY_INLINE float MeanOver(int64_t width, Term term) {
  return static_cast<float>(SumOver(0, width, term) * (1.0 / static_cast<double>(width)));
}

void NormalizeRow(const NormOperands& operands, int64_t row, int64_t width, float epsilon) {
  const float* weight = operands.weight;
  const FloatPointer bias = operands.bias;
  const FloatPointer y = operands.y + row * width;
  FloatPointer x = operands.x + row * width;
  if (operands.addend) {
    const FloatPointer addend = operands.addend + row * width;
    const FloatPointer sum = operands.sum + row * width;
    ForEachVector(0, width, [=](auto lanes) {
      lanes.Store(hn::Add(lanes.Load(x), lanes.Load(addend)), sum);
    });
    x = sum;
  }
  const float mean =
      operands.mean != nullptr ? MeanOver(width, [=](auto lanes) { return lanes.Load(x); }) : 0;
  const auto centred = [=](auto lanes) { return hn::Sub(lanes.Load(x), Splat(mean)); };
  const float variance =
      MeanOver(width, [=](auto lanes) { return hn::Mul(centred(lanes), centred(lanes)); });
  const float inverse_deviation = 1 / std::sqrt(variance + epsilon);
  ForEachVector(0, width, [=](auto lanes) {
    const Floats normal = hn::Mul(centred(lanes), Splat(inverse_deviation));
    lanes.Store(hn::MulAdd(normal, lanes.Load(weight), bias ? lanes.Load(bias) : Splat(0.0F)), y);
  });
  if (operands.mean != nullptr) operands.mean[row] = mean;
  operands.inverse_deviation[row] = inverse_deviation;
}

KernelOrError NewNorm(const KernelSpec& spec) {
  const AxisSplit split = SplitAtLastAxis(spec.inputs[0].shape);
  const auto epsilon = static_cast<float>(spec.op.As<ops::Norm>().eps);
  return KernelFromBody([=, binder = NormBinder(spec)](const Launch& launch) {
    const NormOperands operands = binder.Forward(launch);
    ParallelFor(split.outer, 2 * split.size, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) NormalizeRow(operands, row, split.size, epsilon);
    });
  });
}

// One row of x from some column on, as the norm made it before its weight.
struct NormalRow {
  FloatPointer x;
  float mean;
  float inverse_deviation;

  NormalRow(const NormOperands& operands, int64_t row, int64_t first)
      : x(operands.x + first),
        mean(operands.mean != nullptr ? operands.mean[row] : 0),
        inverse_deviation(operands.inverse_deviation[row]) {}

  HWY_INLINE Floats At(auto lanes) const {
    return hn::Mul(hn::Sub(lanes.Load(x), Splat(mean)), Splat(inverse_deviation));
  }
};

void InputGradient(const NormOperands& operands, int64_t row, int64_t width) {
  const NormalRow normal(operands, row, row * width);
  const FloatPointer dx = operands.dx + row * width;
  const FloatPointer addend = operands.addend ? operands.addend + row * width : FloatPointer();
  const auto gradient = [dy = operands.dy + row * width, weight = operands.weight](auto lanes) {
    return hn::Mul(lanes.Load(dy), lanes.Load(weight));
  };
  const float mean = operands.mean != nullptr ? MeanOver(width, gradient) : 0;
  const float projection =
      MeanOver(width, [=](auto lanes) { return hn::Mul(gradient(lanes), normal.At(lanes)); });
  ForEachVector(0, width, [=](auto lanes) {
    const Floats along = hn::MulAdd(normal.At(lanes), Splat(projection), Splat(mean));
    const Floats own = hn::Mul(hn::Sub(gradient(lanes), along), Splat(normal.inverse_deviation));
    lanes.Store(addend ? hn::Add(own, lanes.Load(addend)) : own, dx);
  });
}

// Columns [begin, end) of dweight, and of dbias if there is one.
void ParameterGradients(const NormOperands& operands, const AxisSplit& split, int64_t begin,
                        int64_t end) {
  for (int64_t column = begin; column < end; column += kColumnTile) {
    const int64_t columns = std::min(kColumnTile, end - column);
    const auto dy = [=, width = split.size](int64_t row, auto lanes) {
      return lanes.Load(operands.dy + (row * width + column));
    };
    const auto product = [=, width = split.size](int64_t row, auto lanes) {
      return hn::Mul(dy(row, lanes), NormalRow(operands, row, row * width + column).At(lanes));
    };
    ReduceColumns<Addition>(0, split.outer, columns, product, operands.dweight + column);
    if (operands.dbias != nullptr) {
      ReduceColumns<Addition>(0, split.outer, columns, dy, operands.dbias + column);
    }
  }
}

KernelOrError NewNormBackward(const KernelSpec& spec) {
  const AxisSplit split = SplitAtLastAxis(spec.inputs[0].shape);
  return KernelFromBody([=, binder = NormBinder(spec)](const Launch& launch) {
    const NormOperands operands = binder.Backward(launch);
    ParallelFor(split.outer, 2 * split.size, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) InputGradient(operands, row, split.size);
    });
    ParallelFor(split.size, split.outer, [&](int64_t begin, int64_t end) {
      ParameterGradients(operands, split, begin, end);
    });
  });
}

void AddKernels(KernelTable& table) { AddNormKinds(table, NewNorm, NewNormBackward); }

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddNormalizationKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
