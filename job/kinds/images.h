// Convolution, pooling and batch norm. An image x is [samples, channels, height, width]. With
// `channels_last`, every tensor of four axes has its second axis last, weights too.
#pragma once

#include <cstdint>

#include "job/kinds/op.h"

namespace troupe::ops {

// How a window slides over x. Each field has a value for the height and one for the width.
struct Window {
  Shape size = {1, 1};
  Shape stride = {1, 1};
  Shape padding = {0, 0};
  Shape dilation = {1, 1};
};

// The weight is [outputs, channels of a group, height, width].
struct Convolution {
  Window window;
  Shape image;  // x's height and width.
  // Of the logical tensors. A shard may hold only some, so a kernel counts them from its operands.
  int64_t groups = 1;
  MathMode mode;
  bool channels_last = false;
};
// x, weight -> y.
inline constexpr Kind<Convolution> kConv2d("conv2d");
// dy, weight -> dx.
inline constexpr Kind<Convolution> kConv2dBackwardInput("conv2d_backward_input");
// dy, x -> dweight.
inline constexpr Kind<Convolution> kConv2dBackwardWeight("conv2d_backward_weight");

struct Pooling {
  Window window;  // It has no dilation.
  Shape image;    // x's height and width.
  bool channels_last = false;
};
// x -> y.
inline constexpr Kind<Pooling> kMaxPool2d("max_pool2d");
// dy, x -> dx. The gradient goes to the first largest of each window.
inline constexpr Kind<Pooling> kMaxPool2dBackward("max_pool2d_backward");
// x -> y. Padding counts as zeros.
inline constexpr Kind<Pooling> kAvgPool2d("avg_pool2d");
// dy -> dx.
inline constexpr Kind<Pooling> kAvgPool2dBackward("avg_pool2d_backward");

// Batch norm takes x as [samples, channels, ...] and all else as [channels]. Its sums are over all
// axes but the channels. Below, `normal` is `(x - mean) / sqrt(variance + eps)`.

// These two have no kernel: once a micro-batch's size is known, they expand into those that follow.
struct TrainingBatchNorm {
  double eps = 0;
  bool per_rank = false;  // Each rank uses the statistics of its own shard.
};
// x, weight, bias -> y, mean, unbiased variance.
inline constexpr Kind<TrainingBatchNorm> kBatchNorm("batch_norm");
// dy, x, weight, mean, unbiased variance -> dx, dweight, dbias.
inline constexpr Kind<TrainingBatchNorm> kBatchNormBackward("batch_norm_backward");

struct ChannelSum {
  double factor = 1;
  OptionalInput mean;
  bool channels_last = false;
};
// x, [mean] -> y: `factor` times the sum of x, or with a mean, of `(x - mean)^2`.
inline constexpr Kind<ChannelSum> kChannelSum("channel_sum");

struct BatchNormApply {
  double eps = 0;
  // Fusion sets these. The addend is added to y before the ReLU.
  OptionalInput addend;
  bool relu = false;
  bool channels_last = false;
};
// x, weight, bias, mean, variance, [addend] -> y: `normal * weight + bias`.
inline constexpr Kind<BatchNormApply> kBatchNormApply("batch_norm_apply");

struct BatchNormInputGradient {
  double eps = 0;
  double factor = 0;
  // Both or neither. Without them the statistics are constants, and the factor's term is left out.
  OptionalInput dweight;
  OptionalInput dbias;
  bool channels_last = false;
};
// dy, x, weight, mean, variance, [dweight], [dbias] -> dx:
// `weight / sqrt(variance + eps) * (dy - factor * (dbias + normal * dweight))`.
inline constexpr Kind<BatchNormInputGradient> kBatchNormInputGradient("batch_norm_input_gradient");

struct BatchNorm {
  double eps = 0;
  bool channels_last = false;
};
// dy, x, mean, variance -> dweight, dbias: the sums of `dy * normal` and of dy.
inline constexpr Kind<BatchNorm> kBatchNormSums("batch_norm_sums");
// x, weight, bias -> y, mean, variance: normalises with the shard's own statistics. The mean and
// the unbiased variance that it gives are multiplied by the shard's share of the samples, so that
// those of the ranks add up to an average.
inline constexpr Kind<BatchNorm> kLocalBatchNorm("local_batch_norm");
// dy, x, weight -> dx, dweight, dbias.
inline constexpr Kind<BatchNorm> kLocalBatchNormBackward("local_batch_norm_backward");

struct MovingAverage {
  double momentum = 0;
  double factor = 1;
};
// x -> average, in place: `(1 - momentum) * average + momentum * factor * x`, where x is finite.
inline constexpr Kind<MovingAverage> kMovingAverage("moving_average");

}  // namespace troupe::ops
