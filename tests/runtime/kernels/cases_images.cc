// Cases for convolutions, pooling and batch norm.

#include "job/kinds/images.h"
#include "tests/runtime/kernels/case_list.h"

namespace troupe {
namespace {

Shape WindowedShape(const Shape& x, int64_t channels, const Shape& window, const Sliding& sliding) {
  Shape y = {x[0], channels};
  for (size_t i = 0; i < 2; ++i) {
    const int64_t extent = sliding.dilation[i] * (window[i] - 1) + 1;
    y.push_back((x[2 + i] + 2 * sliding.padding[i] - extent) / sliding.stride[i] + 1);
  }
  return y;
}

void AddConvolutions(CaseList& cases) {
  const Sliding same = {.padding = {1, 1}};
  AddConvolution(cases, {3, 1, 12, 12}, {16, 1, 3, 3}, same);
  AddConvolution(cases, {2, 16, 7, 9}, {32, 16, 3, 3}, same);
  AddConvolution(cases, {2, 3, 17, 15}, {8, 3, 7, 7}, {{2, 2}, {3, 3}});
  AddConvolution(cases, {2, 5, 11, 13}, {7, 5, 3, 2}, {{2, 3}, {1, 0}, {2, 1}});
  AddConvolution(cases, {1, 17, 9, 9}, {19, 17, 3, 3}, {.padding = {2, 2}, .dilation = {2, 2}});
  // Windows that leave out the last rows, lie wholly in the padding, or cover the image.
  AddConvolution(cases, {2, 4, 10, 11}, {6, 4, 3, 3}, {.stride = {4, 3}});
  AddConvolution(cases, {2, 3, 4, 5}, {5, 3, 2, 1}, {.padding = {3, 2}});
  AddConvolution(cases, {2, 3, 4, 5}, {5, 3, 4, 5}, {});
  // Pointwise, grouped and depthwise.
  AddConvolution(cases, {3, 18, 5, 7}, {21, 18, 1, 1}, {});
  AddConvolution(cases, {3, 18, 5, 7}, {21, 6, 1, 1}, {});
  AddConvolution(cases, {2, 16, 7, 8}, {32, 16, 1, 1}, {.stride = {2, 2}});
  AddConvolution(cases, {2, 6, 8, 7}, {9, 2, 3, 3}, same);
  AddConvolution(cases, {2, 32, 5, 5}, {32, 16, 3, 3}, same);
  AddConvolution(cases, {2, 19, 9, 8}, {19, 1, 3, 3}, {{2, 2}, {1, 1}});
  AddConvolution(cases, {2, 125, 7, 6}, {125, 1, 5, 3}, {{1, 2}, {2, 0}, {1, 2}});
  AddConvolution(cases, {2, 5, 9, 8}, {10, 1, 3, 3}, same);
  // Empty shards of the samples, the outputs, the channels and the groups.
  AddConvolution(cases, {0, 3, 5, 5}, {4, 3, 3, 3}, same);
  AddConvolution(cases, {2, 3, 5, 5}, {0, 3, 3, 3}, same);
  AddConvolution(cases, {2, 0, 5, 5}, {4, 0, 3, 3}, same);
  AddConvolution(cases, {2, 0, 5, 5}, {0, 2, 3, 3}, same);
}

void AddPooling(CaseList& cases, const TestTensor& x, const Shape& window, const Sliding& sliding) {
  const ops::Pooling attributes = {{window, sliding.stride, sliding.padding},
                                   {x.shape[2], x.shape[3]}};
  const TestTensor dy = cases.Floats(WindowedShape(x.shape, x.shape[1], window, sliding));
  cases.Add(ops::kMaxPool2d(attributes), {x}, {Output(dy.shape)});
  cases.Add(ops::kMaxPool2dBackward(attributes), {dy, x}, {Output(x.shape)});
  cases.Add(ops::kAvgPool2d(attributes), {x}, {Output(dy.shape)});
  cases.Add(ops::kAvgPool2dBackward(attributes), {dy}, {Output(x.shape)});
}

void AddPoolings(CaseList& cases) {
  const auto tied = [&](const Shape& shape) { return cases.Integers(shape, DType::kF32, -4, 0); };
  AddPooling(cases, cases.Floats({5, 13, 28, 28}), {2, 2}, {.stride = {2, 2}});
  AddPooling(cases, tied({2, 3, 9, 71}), {3, 3}, {{2, 2}, {1, 1}});
  AddPooling(cases, tied({2, 3, 6, 19}), {3, 5}, {.padding = {1, 2}});
  AddPooling(cases, tied({1, 2, 11, 14}), {2, 3}, {.stride = {4, 3}});
  AddPooling(cases, cases.Floats({2, 5, 7, 7}), {7, 7}, {.stride = {7, 7}});
  AddPooling(cases, cases.Floats({0, 3, 4, 4}), {2, 2}, {.stride = {2, 2}});
  AddPooling(cases, Tensor({1, 1, 1, 6}, {-kInfinite, -kInfinite, 1, kNotANumber, kNotANumber, 2}),
             {1, 2}, {.stride = {1, 2}});
}

void AddBatchNorm(CaseList& cases, const TestTensor& x) {
  const Shape channels = {x.shape[1]};
  const TestTensor dy = cases.Floats(x.shape);
  const TestTensor weight = cases.Floats(channels);
  const TestTensor bias = cases.Floats(channels);
  const TestTensor mean = cases.Floats(channels);
  const TestTensor variance = cases.Floats(channels, 0, 2);
  const TestTensor whole = Output(x.shape);
  const TestTensor each = Output(channels);
  constexpr double kEps = 1e-2;
  constexpr double kFactor = 0.03;
  cases.Add(ops::kChannelSum({kFactor}), {x}, {each});
  cases.Add(ops::kChannelSum({.factor = kFactor, .mean = {1}}), {x, mean}, {each});
  cases.Add(ops::kBatchNormApply({kEps}), {x, weight, bias, mean, variance}, {whole});
  cases.Add(ops::kBatchNormSums({kEps}), {dy, x, mean, variance}, {each, each});
  cases.Add(ops::kBatchNormInputGradient({kEps, kFactor}), {dy, x, weight, mean, variance},
            {whole});
  cases.Add(
      ops::kBatchNormInputGradient({.eps = kEps, .factor = kFactor, .dweight = {5}, .dbias = {6}}),
      {dy, x, weight, mean, variance, cases.Floats(channels), bias}, {whole});
  cases.Add(ops::kLocalBatchNorm({kEps}), {x, weight, bias}, {whole, each, each});
  cases.Add(ops::kLocalBatchNormBackward({kEps}), {dy, x, weight}, {whole, each, each});
  cases.Add(ops::kMovingAverage({.momentum = 0.1, .factor = 1.25}), {mean}, {variance});
  cases.Add(ops::kMovingAverage({.momentum = 0.1, .factor = 1.0}),
            {Tensor({3}, {kNotANumber, 1, kInfinite})}, {Tensor({3}, {2, 3, 4})});
}

}  // namespace

void AddConvolution(CaseList& cases, const Shape& x_shape, const Shape& weight_shape,
                    const Sliding& sliding) {
  const ops::Convolution attributes = {
      .window = {{weight_shape[2], weight_shape[3]},
                 sliding.stride,
                 sliding.padding,
                 sliding.dilation},
      .image = {x_shape[2], x_shape[3]},
      .groups = weight_shape[1] == 0 ? 1 : std::max<int64_t>(x_shape[1] / weight_shape[1], 1)};
  const TestTensor x = cases.Floats(x_shape);
  const TestTensor weight = cases.Floats(weight_shape);
  const TestTensor dy = cases.Floats(
      WindowedShape(x_shape, weight_shape[0], {weight_shape[2], weight_shape[3]}, sliding));
  cases.Add(ops::kConv2d(attributes), {x, weight}, {Output(dy.shape)});
  cases.Add(ops::kConv2dBackwardInput(attributes), {dy, weight}, {Output(x_shape)});
  cases.Add(ops::kConv2dBackwardWeight(attributes), {dy, x}, {Output(weight_shape)});
}

void AddImageCases(CaseList& cases) {
  AddConvolutions(cases);
  AddPoolings(cases);
  AddBatchNorm(cases, cases.Floats({4, 5, 7, 9}));
  AddBatchNorm(cases, cases.Floats({19, 37}));
  AddBatchNorm(cases, cases.Floats({2, 1030, 5, 4}));
  AddBatchNorm(cases, cases.Floats({3, 7, 2399}, 9, 11).Within({8, 7, 2399}, {5, 0, 0}));
  AddBatchNorm(cases, cases.Floats({0, 3, 2, 2}).Within({1, 3, 2, 2}, {1, 0, 0, 0}));
  AddBatchNorm(cases, cases.Floats({2, 0, 2, 2}));
}

}  // namespace troupe
