#include "runtime/kernels/image_geometry.h"

#include <algorithm>

#include "job/kinds/images.h"

namespace troupe {
namespace {

// An operand's shape, with the channels as axis 1 however it is stored.
Shape ChannelsFirst(const Operand& operand, bool channels_last) {
  const Shape& shape = operand.shape;
  if (!channels_last) return shape;
  return {shape[0], shape[3], shape[1], shape[2]};
}

ImageGeometry Describe(const Shape& x, const Shape& y, const ops::Window& window,
                       bool channels_last) {
  const auto axis = [&](size_t i) {
    return WindowAxis{x[2 + i],         y[2 + i],          window.size[i],
                      window.stride[i], window.padding[i], window.dilation[i]};
  };
  return {.samples = x[0],
          .channels = x[1],
          .outputs = y[1],
          .height = axis(0),
          .width = axis(1),
          .channels_last = channels_last};
}

}  // namespace

ImageGeometry PlanConvolution(const KernelSpec& spec) {
  const auto& convolution = spec.op.As<ops::Convolution>();
  const bool channels_last = convolution.channels_last;
  const Shape first = ChannelsFirst(spec.inputs[0], channels_last);
  const Shape second = ChannelsFirst(spec.inputs[1], channels_last);
  const Shape result = ChannelsFirst(spec.outputs[0], channels_last);
  const bool forward = spec.op.Is(ops::kConv2d);
  const bool of_weight = spec.op.Is(ops::kConv2dBackwardWeight);
  const Shape& gradient_x = of_weight ? second : result;
  const Shape& weight = of_weight ? result : second;
  ImageGeometry geometry = Describe(forward ? first : gradient_x, forward ? result : first,
                                    convolution.window, channels_last);
  if (weight[1] > 0) geometry.groups = std::max<int64_t>(geometry.channels / weight[1], 1);
  return geometry;
}

ImageGeometry PlanPooling(const KernelSpec& spec) {
  const auto& [window, image, channels_last] = spec.op.As<ops::Pooling>();
  const bool forward = spec.op.Is(ops::kMaxPool2d, ops::kAvgPool2d);
  const Shape first = ChannelsFirst(spec.inputs[0], channels_last);
  const Shape result = ChannelsFirst(spec.outputs[0], channels_last);
  return Describe(forward ? first : result, forward ? result : first, window, channels_last);
}

}  // namespace troupe
