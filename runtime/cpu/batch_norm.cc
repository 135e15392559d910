// Batch norm, for a run of channels at a time, whose numbers are on the stack.

#include <algorithm>
#include <array>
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

constexpr int64_t kMostChannels = 1024;
template <typename T>
using PerChannel = std::array<T, kMostChannels>;

// Two ways to read a value of each channel for a vector of elements.
HWY_INLINE auto Spread(auto channels) {
  return [=](const float* array) { return channels.Load(array); };
}
HWY_INLINE auto Repeat(int64_t channel) {
  return [=](const float* array) { return Splat(array[channel]); };
}

// Some channels of tensors that have x's shape, as [outer, size, inner]. Its loops call a function
// with the lanes of a vector in such a tensor, and with `of`, which gives the vector of those
// lanes' channels from an array of floats.
class Channels {
 public:
  Channels(const AxisSplit& split, int64_t first, const Launch& launch)
      : split_(split),
        first_(first),
        size_(std::min(kMostChannels, split.size - first)),
        launch_(launch) {}

  // These channels' part of a [channels] operand.
  const float* Input(size_t index) const { return launch_.Input<float>(index) + first_; }
  float* Output(size_t index) const { return launch_.Output<float>(index) + first_; }
  // Sets each channel's element of `array` to value(channel).
  template <typename Value>
  void Set(float* array, Value value) const {
    for (int64_t channel = 0; channel < size_; ++channel)
      array[channel] = static_cast<float>(value(channel));
  }

  // Of one channel's elements. At least 1, because it is a divisor.
  double count() const { return std::max(static_cast<double>(split_.outer * split_.inner), 1.0); }

  template <typename Value>
  void Write(float* result, Value value) const {
    const auto write = [=](auto lanes, auto of) { lanes.Store(value(lanes, of), result); };
    if (split_.inner == 1) {
      return ParallelFor(split_.outer, size_, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          ForEachVector(0, size_, [=, this](auto channels) {
            write(InRow(channels, row), Spread(channels));
          });
        }
      });
    }
    ParallelFor(split_.outer * size_, split_.inner, [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        const int64_t start = Start(plane / size_, plane % size_);
        ForEachVector(start, start + split_.inner,
                      [=, this](auto lanes) { write(lanes, Repeat(plane % size_)); });
      }
    });
  }

  // For each term, its sum in each channel.
  template <typename... Terms>
  std::array<PerChannel<double>, sizeof...(Terms)> Sum(Terms... terms) const {
    using Totals = std::array<PerChannel<double>, sizeof...(Terms)>;
    if (split_.inner != 1) {
      Totals totals;
      ParallelFor(size_, split_.outer * split_.inner, [&](int64_t begin, int64_t end) {
        for (int64_t channel = begin; channel < end; ++channel) {
          auto total = totals.begin();
          (((*total++)[channel] = SumOfPlanes(channel, terms)), ...);
        }
      });
      return totals;
    }
    auto* shares = reinterpret_cast<Totals*>(launch_.workspace.data());
    const int parts = PartsFor(split_.outer, size_);
    RunParts(parts, [&](int part) {
      // The rows of a block are still in the cache for its second term.
      constexpr int64_t kBlockRows = 32;
      for (PerChannel<double>& total : shares[part]) std::fill_n(total.begin(), size_, 0);
      const int64_t end = split_.outer * (part + 1) / parts;
      for (int64_t row = split_.outer * part / parts; row < end; row += kBlockRows) {
        auto total = shares[part].begin();
        (AddRows(row, std::min(row + kBlockRows, end), terms, *total++), ...);
      }
    });
    for (int part = 1; part < parts; ++part) {
      for (size_t term = 0; term < sizeof...(Terms); ++term) {
        for (int64_t channel = 0; channel < size_; ++channel)
          shares[0][term][channel] += shares[part][term][channel];
      }
    }
    return shares[0];
  }

 private:
  int64_t Start(int64_t outer, int64_t channel) const {
    return (outer * split_.size + first_ + channel) * split_.inner;
  }
  HWY_INLINE auto InRow(auto channels, int64_t row) const {
    channels.first += row * split_.size + first_;
    return channels;
  }

  template <typename Term>
  HWY_INLINE double SumOfPlanes(int64_t channel, Term term) const {
    double sum = 0;
    for (int64_t sample = 0; sample < split_.outer; ++sample) {
      sum += SumOver(Start(sample, channel), Start(sample, channel) + split_.inner,
                     [&](auto lanes) { return term(lanes, Repeat(channel)); });
    }
    return sum;
  }

  // The rows add up in float, four at a time so that memory is read in order.
  template <typename Term>
  HWY_FLATTEN void AddRows(int64_t row, int64_t end, Term term, PerChannel<double>& total) const {
    PerChannel<float> sums;
    std::fill_n(sums.begin(), size_, 0.0F);
    const auto add = [&](auto... offsets) {
      ForEachVector(0, size_, [&](auto channels) {
        Floats sum = Splat(0.0F);
        ((sum = hn::Add(sum, term(InRow(channels, row + offsets), Spread(channels)))), ...);
        channels.Store(hn::Add(channels.Load(sums.data()), sum), sums.data());
      });
    };
    for (; row + 4 <= end; row += 4) add(0, 1, 2, 3);
    for (; row < end; ++row) add(0);
    for (int64_t channel = 0; channel < size_; ++channel) total[channel] += sums[channel];
  }

  AxisSplit split_;
  int64_t first_;
  int64_t size_;
  const Launch& launch_;
};

auto Elements(const float* x) {
  return [=](auto lanes, auto /*of*/) { return lanes.Load(x); };
}
auto Centred(const float* x, const float* mean) {
  return [=](auto lanes, auto of) { return hn::Sub(lanes.Load(x), of(mean)); };
}
auto Product(auto a, auto b) {
  return [=](auto lanes, auto of) { return hn::Mul(a(lanes, of), b(lanes, of)); };
}

// x with the statistics that normalise it.
struct Normal {
  const Channels& channels;
  const float* x;
  const float* mean;
  const float* variance;
  double eps;

  double InverseDeviation(int64_t channel) const { return 1 / std::sqrt(variance[channel] + eps); }

  // `addend` may be null.
  void Apply(const float* weight, const float* bias, float* y, const float* addend = nullptr,
             bool relu = false) const {
    PerChannel<float> scale;
    channels.Set(scale.data(), [&](int64_t i) { return weight[i] * InverseDeviation(i); });
    channels.Write(y, [=, centred = Centred(x, mean), scales = scale.data(),
                       floor = relu ? 0 : -kInfinity](auto lanes, auto of) {
      Floats value = hn::MulAdd(centred(lanes, of), of(scales), of(bias));
      if (addend != nullptr) value = hn::Add(value, lanes.Load(addend));
      return hn::IfThenZeroElse(hn::Lt(value, Splat(floor)), value);
    });
  }

  void SumGradients(const float* dy, float* dweight, float* dbias) const {
    const auto sums = channels.Sum(Product(Elements(dy), Centred(x, mean)), Elements(dy));
    channels.Set(dweight, [&](int64_t i) { return sums[0][i] * InverseDeviation(i); });
    channels.Set(dbias, [&](int64_t i) { return sums[1][i]; });
  }

  // `dweight` and `dbias` count `factor` times. They are null if the statistics are constants.
  void InputGradient(const float* dy, const float* weight, const float* dweight, const float* dbias,
                     double factor, float* dx) const {
    PerChannel<float> scale;
    channels.Set(scale.data(), [&](int64_t i) { return weight[i] * InverseDeviation(i); });
    const auto scales = [data = scale.data()](auto /*lanes*/, auto of) { return of(data); };
    if (dweight == nullptr) return channels.Write(dx, Product(Elements(dy), scales));
    PerChannel<float> slope;
    PerChannel<float> offset;
    channels.Set(slope.data(),
                 [&](int64_t i) { return factor * dweight[i] * InverseDeviation(i); });
    channels.Set(offset.data(), [&](int64_t i) { return factor * dbias[i]; });
    const auto unexplained = [=, centred = Centred(x, mean), slopes = slope.data(),
                              offsets = offset.data()](auto lanes, auto of) {
      return hn::Sub(lanes.Load(dy), hn::MulAdd(centred(lanes, of), of(slopes), of(offsets)));
    };
    channels.Write(dx, Product(unexplained, scales));
  }
};

// `factor` times the sum of x, or with a mean, of its squared distance from that.
void SumMoments(const Channels& channels, const float* x, const float* mean, double factor,
                float* result) {
  const auto sums = mean == nullptr ? channels.Sum(Elements(x))
                                    : channels.Sum(Product(Centred(x, mean), Centred(x, mean)));
  channels.Set(result, [&](int64_t i) { return factor * sums[0][i]; });
}

Normal Measure(const Channels& channels, const float* x, float* mean, float* variance, double eps) {
  SumMoments(channels, x, nullptr, 1 / channels.count(), mean);
  SumMoments(channels, x, mean, 1 / channels.count(), variance);
  return {channels, x, mean, variance, eps};
}

// A kernel that calls visit(op's attributes, launch, channels) for all channels of its first input.
template <typename Attributes, typename Visit>
Body ForAllChannels(const KernelSpec& spec, Visit visit) {
  const auto op = spec.op.As<Attributes>();
  const Shape& shape = spec.inputs[0].shape;
  const AxisSplit split = op.channels_last ? SplitAtLastAxis(shape) : SplitAtAxis(shape, 1);
  return [=](const Launch& launch) {
    for (int64_t first = 0; first < split.size; first += kMostChannels)
      visit(op, launch, Channels(split, first, launch));
  };
}

Body ChannelSum(const KernelSpec& spec) {
  return ForAllChannels<ops::ChannelSum>(spec, [](const auto& op, const Launch& launch,
                                                  const Channels& channels) {
    SumMoments(channels, launch.Input<float>(0), op.mean ? channels.Input(op.mean.index) : nullptr,
               op.factor, channels.Output(0));
  });
}

Body Apply(const KernelSpec& spec) {
  return ForAllChannels<ops::BatchNormApply>(
      spec, [](const auto& op, const Launch& launch, const Channels& channels) {
        const Normal normal = {channels, launch.Input<float>(0), channels.Input(3),
                               channels.Input(4), op.eps};
        normal.Apply(channels.Input(1), channels.Input(2), launch.Output<float>(0),
                     launch.Input<float>(op.addend), op.relu);
      });
}

Body Sums(const KernelSpec& spec) {
  return ForAllChannels<ops::BatchNorm>(
      spec, [](const auto& op, const Launch& launch, const Channels& channels) {
        const Normal normal = {channels, launch.Input<float>(1), channels.Input(2),
                               channels.Input(3), op.eps};
        normal.SumGradients(launch.Input<float>(0), channels.Output(0), channels.Output(1));
      });
}

Body InputGradient(const KernelSpec& spec) {
  return ForAllChannels<ops::BatchNormInputGradient>(
      spec, [](const auto& op, const Launch& launch, const Channels& channels) {
        const Normal normal = {channels, launch.Input<float>(1), channels.Input(3),
                               channels.Input(4), op.eps};
        normal.InputGradient(launch.Input<float>(0), channels.Input(2),
                             op.dweight ? channels.Input(op.dweight.index) : nullptr,
                             op.dbias ? channels.Input(op.dbias.index) : nullptr, op.factor,
                             launch.Output<float>(0));
      });
}

Body Local(const KernelSpec& spec) {
  const Operand& batch = spec.inputs[0];
  const double share = static_cast<double>(batch.shape[0]) /
                       std::max(static_cast<double>(batch.logical_shape[0]), 1.0);
  return ForAllChannels<ops::BatchNorm>(
      spec, [=](const auto& op, const Launch& launch, const Channels& channels) {
        float* mean = channels.Output(1);
        float* variance = channels.Output(2);
        Measure(channels, launch.Input<float>(0), mean, variance, op.eps)
            .Apply(channels.Input(1), channels.Input(2), launch.Output<float>(0));
        const double unbiasing = channels.count() / std::max(channels.count() - 1, 1.0);
        channels.Set(mean, [&](int64_t i) { return share * mean[i]; });
        channels.Set(variance, [&](int64_t i) { return share * unbiasing * variance[i]; });
      });
}

Body LocalBackward(const KernelSpec& spec) {
  return ForAllChannels<ops::BatchNorm>(
      spec, [](const auto& op, const Launch& launch, const Channels& channels) {
        const auto* dy = launch.Input<float>(0);
        PerChannel<float> mean;
        PerChannel<float> variance;
        const Normal normal =
            Measure(channels, launch.Input<float>(1), mean.data(), variance.data(), op.eps);
        normal.SumGradients(dy, channels.Output(1), channels.Output(2));
        normal.InputGradient(dy, channels.Input(2), channels.Output(1), channels.Output(2),
                             1 / channels.count(), launch.Output<float>(0));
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
