#include "runtime/kernels/image_geometry.h"

#include <algorithm>

namespace troupe {
namespace {

ImageGeometry Describe(const Shape& x, const Shape& y, const Shape& window, const Shape& dilation,
                       const Attributes& attributes) {
  const Shape stride = attributes.Integers("stride");
  const Shape padding = attributes.Integers("padding");
  const auto axis = [&](size_t i) {
    return WindowAxis{x[2 + i], y[2 + i], window[i], stride[i], padding[i], dilation[i]};
  };
  return {.samples = x[0], .channels = x[1], .outputs = y[1], .height = axis(0), .width = axis(1)};
}

}  // namespace

ImageGeometry PlanConvolution(const KernelSpec& spec) {
  const Shape& first = spec.inputs[0].shape;
  const Shape& second = spec.inputs[1].shape;
  const Shape& result = spec.outputs[0].shape;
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
  const Shape& first = spec.inputs[0].shape;
  const Shape& result = spec.outputs[0].shape;
  return Describe(forward ? first : result, forward ? result : first,
                  spec.attributes.Integers("kernel"), {1, 1}, spec.attributes);
}

}  // namespace troupe
