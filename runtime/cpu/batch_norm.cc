// Batch norm. Threads share out whole channels for the sums, so these do not depend on the number
// of threads.

#include <algorithm>
#include <cmath>

#include "job/kinds/images.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/reduction.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/batch_norm.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

Floats SplatFloat(double value) { return Splat(static_cast<float>(value)); }

// Makes `normal` from x.
struct Statistics {
  float mean;
  double inverse_deviation;

  Statistics(double average, double variance, double eps)
      : mean(static_cast<float>(average)), inverse_deviation(1 / std::sqrt(variance + eps)) {}
};

// One channel's elements in tensors of x's shape: a plane in each sample.
class Channel {
 public:
  Channel(const AxisSplit& split, int64_t index) : split_(split), index_(index) {}

  // Its element of one of the launch's [channels] operands.
  float Input(const Launch& launch, size_t input) const {
    return launch.Input<float>(input)[index_];
  }
  void SetOutput(const Launch& launch, size_t output, double value) const {
    launch.Output<float>(output)[index_] = static_cast<float>(value);
  }

  // At least 1, because it is a divisor.
  double count() const { return std::max(static_cast<double>(split_.outer * split_.inner), 1.0); }

  double Sum(const float* x) const {
    return SumOfTerms([=](auto lanes) { return lanes.Load(x); });
  }

  double SumOfSquares(const float* x, float mean) const {
    return SumOfTerms([=](auto lanes) {
      const Floats centred = hn::Sub(lanes.Load(x), Splat(mean));
      return hn::Mul(centred, centred);
    });
  }

  double WeightGradient(const float* dy, const float* x, const Statistics& statistics) const {
    return statistics.inverse_deviation * SumOfTerms([=, mean = statistics.mean](auto lanes) {
             return hn::Mul(lanes.Load(dy), hn::Sub(lanes.Load(x), Splat(mean)));
           });
  }

  // `addend` may be null.
  void Apply(const float* x, const Statistics& statistics, float weight, float bias, float* y,
             const float* addend = nullptr, bool relu = false) const {
    const Floats mean = Splat(statistics.mean);
    const Floats scale = SplatFloat(weight * statistics.inverse_deviation);
    const Floats floor = Splat(relu ? 0 : -kInfinity);
    Write(y, [&](auto lanes) {
      Floats value = hn::MulAdd(hn::Sub(lanes.Load(x), mean), scale, Splat(bias));
      if (addend != nullptr) value = hn::Add(value, lanes.Load(addend));
      return hn::IfThenZeroElse(hn::Lt(value, floor), value);
    });
  }

  // For statistics that do not depend on x.
  void FrozenInputGradient(const float* dy, const Statistics& statistics, float weight,
                           float* dx) const {
    const Floats scale = SplatFloat(weight * statistics.inverse_deviation);
    Write(dx, [&](auto lanes) { return hn::Mul(lanes.Load(dy), scale); });
  }

  // `dweight` and `dbias` are divided by the number of elements that they add up.
  void InputGradient(const float* dy, const float* x, const Statistics& statistics, float weight,
                     double dweight, double dbias, float* dx) const {
    const Floats mean = Splat(statistics.mean);
    const Floats scale = SplatFloat(weight * statistics.inverse_deviation);
    const Floats slope = SplatFloat(dweight * statistics.inverse_deviation);
    const Floats offset = SplatFloat(dbias);
    Write(dx, [&](auto lanes) {
      const Floats explained = hn::MulAdd(hn::Sub(lanes.Load(x), mean), slope, offset);
      return hn::Mul(hn::Sub(lanes.Load(dy), explained), scale);
    });
  }

 private:
  int64_t Plane(int64_t sample) const { return (sample * split_.size + index_) * split_.inner; }

  template <typename Term>
  HWY_INLINE double SumOfTerms(Term term) const {
    double sum = 0;
    for (int64_t sample = 0; sample < split_.outer; ++sample) {
      sum += SumOver(Plane(sample), Plane(sample) + split_.inner, term);
    }
    return sum;
  }

  template <typename Value>
  HWY_INLINE void Write(float* result, Value value) const {
    for (int64_t sample = 0; sample < split_.outer; ++sample) {
      ForEachVector(Plane(sample), Plane(sample) + split_.inner,
                    [&](auto lanes) { lanes.Store(value(lanes), result); });
    }
  }

  AxisSplit split_;
  int64_t index_;
};

// A kernel that calls visit(launch, channel) for each channel of its first input.
template <typename Visit>
Body ForEachChannel(const KernelSpec& spec, Visit visit) {
  return [split = SplitAtAxis(spec.inputs[0].shape, 1), visit](const Launch& launch) {
    ParallelFor(split.size, split.outer * split.inner, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) visit(launch, Channel(split, index));
    });
  };
}

Body ChannelSum(const KernelSpec& spec) {
  const auto sum_of = spec.op.As<ops::ChannelSum>();
  return ForEachChannel(spec, [=](const Launch& launch, const Channel& channel) {
    const auto* x = launch.Input<float>(0);
    const double sum = !sum_of.mean
                           ? channel.Sum(x)
                           : channel.SumOfSquares(x, channel.Input(launch, sum_of.mean.index));
    channel.SetOutput(launch, 0, sum_of.factor * sum);
  });
}

Body Apply(const KernelSpec& spec) {
  const auto apply = spec.op.As<ops::BatchNormApply>();
  return ForEachChannel(spec, [=](const Launch& launch, const Channel& channel) {
    const Statistics statistics(channel.Input(launch, 3), channel.Input(launch, 4), apply.eps);
    channel.Apply(launch.Input<float>(0), statistics, channel.Input(launch, 1),
                  channel.Input(launch, 2), launch.Output<float>(0),
                  launch.Input<float>(apply.addend), apply.relu);
  });
}

Body Sums(const KernelSpec& spec) {
  const double eps = spec.op.As<ops::BatchNorm>().eps;
  return ForEachChannel(spec, [=](const Launch& launch, const Channel& channel) {
    const auto* dy = launch.Input<float>(0);
    const Statistics statistics(channel.Input(launch, 2), channel.Input(launch, 3), eps);
    channel.SetOutput(launch, 0, channel.WeightGradient(dy, launch.Input<float>(1), statistics));
    channel.SetOutput(launch, 1, channel.Sum(dy));
  });
}

Body InputGradient(const KernelSpec& spec) {
  const auto op = spec.op.As<ops::BatchNormInputGradient>();
  return ForEachChannel(spec, [=](const Launch& launch, const Channel& channel) {
    const auto* dy = launch.Input<float>(0);
    auto* dx = launch.Output<float>(0);
    const float weight = channel.Input(launch, 2);
    const Statistics statistics(channel.Input(launch, 3), channel.Input(launch, 4), op.eps);
    if (!op.dweight) {
      channel.FrozenInputGradient(dy, statistics, weight, dx);
    } else {
      channel.InputGradient(dy, launch.Input<float>(1), statistics, weight,
                            op.factor * channel.Input(launch, op.dweight.index),
                            op.factor * channel.Input(launch, op.dbias.index), dx);
    }
  });
}

Body Local(const KernelSpec& spec) {
  const Operand& batch = spec.inputs[0];
  const double eps = spec.op.As<ops::BatchNorm>().eps;
  const double share = static_cast<double>(batch.shape[0]) /
                       std::max(static_cast<double>(batch.logical_shape[0]), 1.0);
  return ForEachChannel(spec, [=](const Launch& launch, const Channel& channel) {
    const auto* x = launch.Input<float>(0);
    const double mean = channel.Sum(x) / channel.count();
    const double squares = channel.SumOfSquares(x, static_cast<float>(mean));
    channel.Apply(x, Statistics(mean, squares / channel.count(), eps), channel.Input(launch, 1),
                  channel.Input(launch, 2), launch.Output<float>(0));
    channel.SetOutput(launch, 1, share * mean);
    channel.SetOutput(launch, 2, share * squares / std::max(channel.count() - 1, 1.0));
  });
}

Body LocalBackward(const KernelSpec& spec) {
  const double eps = spec.op.As<ops::BatchNorm>().eps;
  return ForEachChannel(spec, [=](const Launch& launch, const Channel& channel) {
    const auto* dy = launch.Input<float>(0);
    const auto* x = launch.Input<float>(1);
    const double count = channel.count();
    const auto mean = static_cast<float>(channel.Sum(x) / count);
    const Statistics statistics(mean, channel.SumOfSquares(x, mean) / count, eps);
    const double dweight = channel.WeightGradient(dy, x, statistics);
    const double dbias = channel.Sum(dy);
    channel.InputGradient(dy, x, statistics, channel.Input(launch, 2), dweight / count,
                          dbias / count, launch.Output<float>(0));
    channel.SetOutput(launch, 1, dweight);
    channel.SetOutput(launch, 2, dbias);
  });
}

Body MovingAverage(const KernelSpec& spec) {
  const double momentum = spec.op.As<ops::MovingAverage>().momentum;
  const double weight = momentum * spec.op.As<ops::MovingAverage>().factor;
  return [=, count = ElementCount(spec.outputs[0].shape)](const Launch& launch) {
    const auto* x = launch.Input<float>(0);
    auto* average = launch.Output<float>(0);
    for (int64_t i = 0; i < count; ++i) {
      if (!std::isfinite(x[i])) continue;  // One bad batch must not spoil the average for good.
      average[i] = static_cast<float>((1 - momentum) * average[i] + weight * x[i]);
    }
  };
}

void AddKernels(KernelTable& table) {
  AddKernel(table, ops::kChannelSum, ChannelSum);
  AddKernel(table, ops::kBatchNormApply, Apply);
  AddKernel(table, ops::kBatchNormSums, Sums);
  AddKernel(table, ops::kBatchNormInputGradient, InputGradient);
  AddKernel(table, ops::kLocalBatchNorm, Local);
  AddKernel(table, ops::kLocalBatchNormBackward, LocalBackward);
  AddKernel(table, ops::kMovingAverage, MovingAverage);
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddBatchNormKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
