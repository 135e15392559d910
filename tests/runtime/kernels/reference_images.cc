// Convolutions, pooling and batch norm.

#include <algorithm>
#include <cmath>
#include <vector>

#include "job/kinds/images.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe::reference {
namespace {

struct Tap {
  int64_t in_window;
  int64_t in_plane;
};

// For each pixel of y, the elements of its window that are not padding, in row-major order.
std::vector<std::vector<Tap>> Windows(const ops::Window& sliding, const Shape& x, const Shape& y) {
  const auto& [window, stride, padding, dilation] = sliding;
  std::vector<std::vector<Tap>> windows;
  ForEachPosition({y[2], y[3]}, [&](const Shape& pixel) {
    windows.emplace_back();
    ForEachPosition(window, [&](const Shape& tap) {
      const int64_t row = pixel[0] * stride[0] - padding[0] + tap[0] * dilation[0];
      const int64_t column = pixel[1] * stride[1] - padding[1] + tap[1] * dilation[1];
      if (row < 0 || row >= x[2] || column < 0 || column >= x[3]) return;
      windows.back().push_back({IndexOf(window, tap), row * x[3] + column});
    });
  });
  return windows;
}

double* Plane(TestTensor& tensor, int64_t first, int64_t second) {
  return &At(tensor, {first, second, 0, 0});
}

// Calls visit(x, weight, y) with the elements of each term of the convolution.
template <typename Visit>
void ForEachTerm(const KernelCase& test, TestTensor& x, TestTensor& weight, TestTensor& y,
                 Visit visit) {
  const auto windows = Windows(test.op.As<ops::Convolution>().window, x.shape, y.shape);
  const int64_t channels = weight.shape[1];
  ForEachPosition({y.shape[0], y.shape[1], channels}, [&](const Shape& at) {
    const int64_t group = at[1] / (y.shape[1] / (x.shape[1] / channels));
    double* image = Plane(x, at[0], group * channels + at[2]);
    double* filter = Plane(weight, at[1], at[2]);
    double* result = Plane(y, at[0], at[1]);
    for (size_t pixel = 0; pixel < windows.size(); ++pixel) {
      for (const Tap& tap : windows[pixel]) {
        visit(image[tap.in_plane], filter[tap.in_window], result[pixel]);
      }
    }
  });
}

void Convolution(KernelCase& test) {
  ForEachTerm(test, test.inputs[0], test.inputs[1], test.outputs[0],
              [](double x, double weight, double& y) { y += x * weight; });
}

void ConvolutionBackwardInput(KernelCase& test) {
  ForEachTerm(test, test.outputs[0], test.inputs[1], test.inputs[0],
              [](double& dx, double weight, double dy) { dx += dy * weight; });
}

void ConvolutionBackwardWeight(KernelCase& test) {
  ForEachTerm(test, test.inputs[1], test.outputs[0], test.inputs[0],
              [](double x, double& dweight, double dy) { dweight += dy * x; });
}

// A pooling is a weighted sum: visit(index in x, index in y, weight) gets its terms.
void ForEachPooled(const KernelCase& test, const TestTensor& x, const TestTensor& y,
                   const std::function<void(int64_t, int64_t, double)>& visit) {
  const ops::Window& window = test.op.As<ops::Pooling>().window;
  const auto windows = Windows(window, x.shape, y.shape);
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    const int64_t plane = i / std::ssize(windows) * x.shape[2] * x.shape[3];
    const std::vector<Tap>& taps = windows[i % windows.size()];
    if (test.op.Is(ops::kAvgPool2d, ops::kAvgPool2dBackward)) {
      const double share = 1 / static_cast<double>(ElementCount(window.size));
      for (const Tap& tap : taps) visit(plane + tap.in_plane, i, share);
      continue;
    }
    const auto below = [](double a, double b) { return !std::isnan(a) && !(a >= b); };
    const auto value = [&](const Tap& tap) { return x.values[plane + tap.in_plane]; };
    visit(plane + std::ranges::max_element(taps, below, value)->in_plane, i, 1);
  }
}

void Pool(KernelCase& test) {
  ForEachPooled(test, test.inputs[0], test.outputs[0], [&](int64_t x, int64_t y, double weight) {
    test.outputs[0].values[y] += weight * test.inputs[0].values[x];
  });
}

void PoolBackward(KernelCase& test) {
  const TestTensor& image = test.inputs.size() > 1 ? test.inputs[1] : test.outputs[0];
  ForEachPooled(test, image, test.inputs[0], [&](int64_t x, int64_t y, double weight) {
    test.outputs[0].values[x] += weight * test.inputs[0].values[y];
  });
}

using Values = std::vector<double>;
// A function of an element's index and its channel.
using Term = std::function<double(size_t, size_t)>;

size_t ChannelOf(const Shape& shape, size_t index) {
  return index / ElementCount(std::span(shape).subspan(2)) % shape[1];
}

Values ForEachElement(const Operand& x, const Term& term) {
  Values result(ElementCount(x.shape));
  for (size_t i = 0; i < result.size(); ++i) result[i] = term(i, ChannelOf(x.shape, i));
  return result;
}

Values ChannelSums(const Operand& x, double factor, const Values& terms) {
  Values sums(x.shape[1]);
  for (size_t i = 0; i < terms.size(); ++i) sums[ChannelOf(x.shape, i)] += factor * terms[i];
  return sums;
}

Values Squares(const TestTensor& x, const Values& mean) {
  return ForEachElement(
      x, [&](size_t i, size_t channel) { return std::pow(x.values[i] - mean[channel], 2); });
}

// Batch norm of x under given statistics.
struct Normalization {
  const TestTensor& x;
  Values mean;
  Values variance;
  double eps;

  double Deviation(size_t channel) const { return std::sqrt(variance[channel] + eps); }
  double Normal(size_t i, size_t channel) const {
    return (x.values[i] - mean[channel]) / Deviation(channel);
  }

  Values Apply(const Values& weight, const Values& bias) const {
    return ForEachElement(x, [&](size_t i, size_t channel) {
      return Normal(i, channel) * weight[channel] + bias[channel];
    });
  }

  Values WeightGradient(const Values& dy) const {
    const auto term = [&](size_t i, size_t channel) { return dy[i] * Normal(i, channel); };
    return ChannelSums(x, 1, ForEachElement(x, term));
  }

  Values InputGradient(const Values& dy, const Values& weight, double factor, const Values& dweight,
                       const Values& dbias) const {
    return ForEachElement(x, [&](size_t i, size_t channel) {
      return weight[channel] / Deviation(channel) *
             (dy[i] - factor * (dbias[channel] + Normal(i, channel) * dweight[channel]));
    });
  }
};

// x is input `x`, and the mean and the variance are the inputs from `mean`.
template <typename Attributes>
Normalization Given(const KernelCase& test, size_t x, size_t mean) {
  return {test.inputs[x], test.inputs[mean].values, test.inputs[mean + 1].values,
          test.op.As<Attributes>().eps};
}

double CountInChannel(const Operand& x) {
  return static_cast<double>(x.shape[0] * ElementCount(std::span(x.shape).subspan(2)));
}

Normalization Local(const KernelCase& test, const TestTensor& x) {
  const Values mean = ChannelSums(x, 1 / CountInChannel(x), x.values);
  return {x, mean, ChannelSums(x, 1 / CountInChannel(x), Squares(x, mean)),
          test.op.As<ops::BatchNorm>().eps};
}

void ChannelSum(KernelCase& test) {
  const TestTensor& x = test.inputs[0];
  const auto& sum = test.op.As<ops::ChannelSum>();
  test.outputs[0].values = ChannelSums(
      x, sum.factor, sum.mean ? Squares(x, test.inputs[sum.mean.index].values) : x.values);
}

void BatchNormApply(KernelCase& test) {
  test.outputs[0].values =
      Given<ops::BatchNormApply>(test, 0, 3).Apply(test.inputs[1].values, test.inputs[2].values);
}

void BatchNormSums(KernelCase& test) {
  const TestTensor& dy = test.inputs[0];
  test.outputs[0].values = Given<ops::BatchNorm>(test, 1, 2).WeightGradient(dy.values);
  test.outputs[1].values = ChannelSums(dy, 1, dy.values);
}

void BatchNormInputGradient(KernelCase& test) {
  const auto& op = test.op.As<ops::BatchNormInputGradient>();
  const auto sums = [&](ops::OptionalInput input) {
    return input ? test.inputs[input.index].values : Values(test.inputs[0].shape[1]);
  };
  test.outputs[0].values = Given<ops::BatchNormInputGradient>(test, 1, 3)
                               .InputGradient(test.inputs[0].values, test.inputs[2].values,
                                              op.factor, sums(op.dweight), sums(op.dbias));
}

void LocalBatchNorm(KernelCase& test) {
  const TestTensor& x = test.inputs[0];
  const Normalization local = Local(test, x);
  const double share = static_cast<double>(x.shape[0]) / static_cast<double>(x.logical_shape[0]);
  const double count = CountInChannel(x);
  test.outputs[0].values = local.Apply(test.inputs[1].values, test.inputs[2].values);
  test.outputs[1].values = ChannelSums(x, share / count, x.values);
  test.outputs[2].values = ChannelSums(x, share / (count - 1), Squares(x, local.mean));
}

void LocalBatchNormBackward(KernelCase& test) {
  const TestTensor& dy = test.inputs[0];
  const Normalization local = Local(test, test.inputs[1]);
  test.outputs[1].values = local.WeightGradient(dy.values);
  test.outputs[2].values = ChannelSums(dy, 1, dy.values);
  test.outputs[0].values =
      local.InputGradient(dy.values, test.inputs[2].values, 1 / CountInChannel(dy),
                          test.outputs[1].values, test.outputs[2].values);
}

void MovingAverage(KernelCase& test) {
  const double momentum = test.op.As<ops::MovingAverage>().momentum;
  Values& average = test.outputs[0].values;
  for (size_t i = 0; i < average.size(); ++i) {
    const double x = test.op.As<ops::MovingAverage>().factor * test.inputs[0].values[i];
    if (std::isfinite(x)) average[i] = std::lerp(average[i], x, momentum);
  }
}

}  // namespace

Table Images() {
  return {
      {ops::kConv2d, Convolution},
      {ops::kConv2dBackwardInput, ConvolutionBackwardInput},
      {ops::kConv2dBackwardWeight, ConvolutionBackwardWeight},
      {ops::kMaxPool2d, Pool},
      {ops::kMaxPool2dBackward, PoolBackward},
      {ops::kAvgPool2d, Pool},
      {ops::kAvgPool2dBackward, PoolBackward},
      {ops::kChannelSum, ChannelSum},
      {ops::kBatchNormApply, BatchNormApply},
      {ops::kBatchNormSums, BatchNormSums},
      {ops::kBatchNormInputGradient, BatchNormInputGradient},
      {ops::kLocalBatchNorm, LocalBatchNorm},
      {ops::kLocalBatchNormBackward, LocalBatchNormBackward},
      {ops::kMovingAverage, MovingAverage},
  };
}

}  // namespace troupe::reference
