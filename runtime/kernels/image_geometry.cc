#include "runtime/kernels/image_geometry.h"

#include <algorithm>

namespace troupe {
namespace {

// An operand's shape, with the channels as axis 1 however it is stored.
Shape ChannelsFirst(const KernelSpec& spec, const Operand& operand) {
  const Shape& shape = operand.shape;
  if (!spec.attributes.Flag("channels_last")) return shape;
  return {shape[0], shape[3], shape[1], shape[2]};
}

ImageGeometry Describe(const Shape& x, const Shape& y, const Shape& window, const Shape& dilation,
                       const Attributes& attributes) {
  const Shape stride = attributes.Integers("stride");
  const Shape padding = attributes.Integers("padding");
  const auto axis = [&](size_t i) {
    return WindowAxis{x[2 + i], y[2 + i], window[i], stride[i], padding[i], dilation[i]};
  };
  return {.samples = x[0],
          .channels = x[1],
          .outputs = y[1],
          .height = axis(0),
          .width = axis(1),
          .channels_last = attributes.Flag("channels_last")};
}

}  // namespace

ImageGeometry PlanConvolution(const KernelSpec& spec) {
  const Shape first = ChannelsFirst(spec, spec.inputs[0]);
  const Shape second = ChannelsFirst(spec, spec.inputs[1]);
  const Shape result = ChannelsFirst(spec, spec.outputs[0]);
  const bool forward = spec.kind == "conv2d";
  const bool of_weight = spec.kind == "conv2d_backward_weight";
  const Shape& gradient_x = of_weight ? second : result;
  const Shape& weight = of_weight ? result : second;
  ImageGeometry geometry =
      Describe(forward ? first : gradient_x, forward ? result : first, {weight[2], weight[3]},
               spec.attributes.Integers("dilation"), spec.attributes);
  if (weight[1] > 0) geometry.groups = std::max<int64_t>(geometry.channels / weight[1], 1);
  return geometry;
}

ImageGeometry PlanPooling(const KernelSpec& spec) {
  const bool forward = !spec.kind.ends_with("_backward");
  const Shape first = ChannelsFirst(spec, spec.inputs[0]);
  const Shape result = ChannelsFirst(spec, spec.outputs[0]);
  return Describe(forward ? first : result, forward ? result : first,
                  spec.attributes.Integers("kernel"), {1, 1}, spec.attributes);
}

}  // namespace troupe
