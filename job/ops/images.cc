// Convolution and pooling: a window that slides over images. Samples and channels can be split.
// Height and width cannot, because windows would cross the cuts.

#include <algorithm>
#include <numeric>
#include <utility>

#include "job/gpu_workspace.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

constexpr std::string_view kImageAxes = "[samples, channels, height, width]";

// An attribute with a value for the height and one for the width.
absl::StatusOr<Shape> Pair(const Attributes& attributes, std::string_view name, int64_t least,
                           const Shape& fallback) {
  constexpr int64_t kMost = int64_t{1} << 24;  // The libraries take these as 32-bit integers.
  const Shape pair = attributes.Has(name) ? attributes.Integers(name) : fallback;
  const auto fits = [&](int64_t value) { return value >= least && value <= kMost; };
  if (pair.size() == 2 && std::ranges::all_of(pair, fits)) return pair;
  return Refusal(name, " must be [height, width], each from ", least, " to ", kMost, ", not ",
                 ToString(pair));
}

absl::Status RequireImages(const Builder& builder, ValueId input, std::string_view axes) {
  const Shape& shape = builder.shape(input);
  if (shape.size() == 4 && shape[2] > 0 && shape[3] > 0) return absl::OkStatus();
  return Refusal(Describe(builder, input), " must be ", axes, ", with a height and width above 0");
}

struct Window {
  Shape kernel;
  Shape stride;
  Shape padding;
  Shape dilation = {1, 1};

  // `shape` with the number of windows in place of its height and width.
  absl::StatusOr<Shape> SlideOver(const Shape& shape) const {
    Shape result = shape;
    for (const int axis : {0, 1}) {
      const int64_t last = shape[2 + axis] + 2 * padding[axis] - 1;
      if (kernel[axis] - 1 > last / dilation[axis]) {
        return Refusal("a window of ", ToString(kernel), " with dilation ", ToString(dilation),
                       " does not fit in ", ToString(shape), " with padding ", ToString(padding));
      }
      result[2 + axis] = (last - (kernel[axis] - 1) * dilation[axis]) / stride[axis] + 1;
    }
    return result;
  }
};

absl::StatusOr<ValueId> BuildConvolution(Builder& builder, Inputs inputs,
                                         const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_RETURN_IF_ERROR(RequireImages(builder, inputs[0], kImageAxes));
  TROUPE_RETURN_IF_ERROR(
      RequireImages(builder, inputs[1], "[outputs, channels / groups, height, width]"));
  const Shape& x = builder.shape(inputs[0]);
  const Shape& weight = builder.shape(inputs[1]);
  const int64_t groups = attributes.Integer("groups", 1);
  if (groups < 1 || x[1] % groups != 0 || weight[0] % groups != 0) {
    return Refusal("cannot cut ", x[1], " channels and ", weight[0], " outputs into ", groups,
                   " groups");
  }
  if (weight[1] != x[1] / groups) {
    return Refusal("axis 1 of the weight ", Describe(builder, inputs[1]), " must be ",
                   x[1] / groups, ", the channels of ", groups == 1 ? "" : "a group of ",
                   Describe(builder, inputs[0]));
  }
  Window window{.kernel = {weight[2], weight[3]}};
  TROUPE_ASSIGN_OR_RETURN(window.stride, Pair(attributes, "stride", 1, {1, 1}));
  TROUPE_ASSIGN_OR_RETURN(window.padding, Pair(attributes, "padding", 0, {0, 0}));
  TROUPE_ASSIGN_OR_RETURN(window.dilation, Pair(attributes, "dilation", 1, {1, 1}));
  TROUPE_ASSIGN_OR_RETURN(Shape shape, window.SlideOver(x));
  shape[1] = weight[0];
  return builder.Emit(
      "conv2d", {inputs[0], inputs[1]}, {{builder.type(inputs[0]).dtype, std::move(shape)}},
      {{"stride", window.stride}, {"padding", window.padding}, {"dilation", window.dilation}});
}

void ConvolutionGradient(Backward& back) {
  const ValueId x = back.input(0);
  const ValueId weight = back.input(1);
  const ValueId dy = back.output_gradient();
  // The weight goes first: its reduction can then overlap the other convolution.
  if (back.Wants(1)) {
    back.Give(1,
              back.Emit("conv2d_backward_weight", {dy, x}, {back.type(weight)}, back.attributes()));
  }
  if (back.Wants(0)) {
    back.Give(0,
              back.Emit("conv2d_backward_input", {dy, weight}, {back.type(x)}, back.attributes()));
  }
}

int64_t ConvolutionWorkspace(const Attributes& attributes, std::span<const TensorType> operands) {
  if (operands[0].dtype == DType::kF32 && !attributes.Flag("tf32")) return 0;
  const bool channels_last = attributes.Flag("channels_last");
  bool converts = !channels_last;
  double padded_bytes = 0;
  for (TensorType operand : operands) {
    int64_t& channels = operand.shape[channels_last ? 3 : 1];
    converts = converts || channels % kTensorCoreChannels != 0;
    channels = RoundUp(channels, kTensorCoreChannels);
    padded_bytes += static_cast<double>(operand.bytes());
  }
  return converts ? ConvertingConvolutionWorkspace(padded_bytes) : 0;
}

// Which operand of a kernel has the shape of each of the convolution's three tensors.
struct Convolution {
  int x = 0;
  int weight = 0;
  int y = 0;

  ShardingRule Sharding(const Graph& graph, const Node& node) const {
    const OperandShapes operands = graph.ShapesOf(node);
    const int64_t channels = (*operands.shapes[x])[1];
    const Shape& filters = *operands.shapes[weight];
    std::vector<std::string> labels(3, "n");
    labels[weight].clear();
    if (channels == filters[1]) {
      labels[x] = "nc";
      labels[weight] = "oc";
      labels[y] = "no";
    } else if (std::gcd(channels, filters[0]) == channels / filters[1]) {
      // A factor may be cut into as many blocks as divide all its axes. Only here, as in a
      // depthwise convolution, is each of those a whole group.
      labels[x] = labels[y] = "ng";
      labels[weight] = "g";
    }
    return {FactorsOf(labels), {{0}, {1}}};
  }

  double Flops(const Attributes& /*attributes*/, std::span<const Shape> shapes) const {
    return 2.0 * static_cast<double>(ElementCount(shapes[y])) *
           static_cast<double>(ElementCount(std::span(shapes[weight]).subspan(1)));
  }

  OpDefinition Complete(OpDefinition op) const {
    op.sharding = std::bind_front(&Convolution::Sharding, *this);
    op.flops = std::bind_front(&Convolution::Flops, *this);
    op.gpu_workspace = ConvolutionWorkspace;
    op.widths = "g>g";
    return op;
  }
};

auto BuildPool(std::string_view name) {
  return [name](Builder& builder, Inputs inputs,
                const Attributes& attributes) -> absl::StatusOr<ValueId> {
    TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
    TROUPE_RETURN_IF_ERROR(RequireImages(builder, inputs[0], kImageAxes));
    Window window;
    TROUPE_ASSIGN_OR_RETURN(window.kernel, Pair(attributes, "kernel", 1, {}));
    TROUPE_ASSIGN_OR_RETURN(window.stride, Pair(attributes, "stride", 1, window.kernel));
    TROUPE_ASSIGN_OR_RETURN(window.padding, Pair(attributes, "padding", 0, {0, 0}));
    // So that no window holds only padding.
    if (window.padding[0] > window.kernel[0] / 2 || window.padding[1] > window.kernel[1] / 2) {
      return Refusal("padding ", ToString(window.padding), " must be at most half the kernel ",
                     ToString(window.kernel));
    }
    TROUPE_ASSIGN_OR_RETURN(Shape shape, window.SlideOver(builder.shape(inputs[0])));
    return builder.Emit(
        name, {inputs[0]}, {{builder.type(inputs[0]).dtype, std::move(shape)}},
        {{"kernel", window.kernel}, {"stride", window.stride}, {"padding", window.padding}});
  };
}

auto PoolSharding(std::vector<std::vector<int>> linear_in) {
  return [linear_in = std::move(linear_in)](const Graph&, const Node& node) {
    return ShardingRule{FactorsOf(std::vector<std::string>(node.inputs.size() + 1, "nc")),
                        linear_in};
  };
}

void MaxPoolGradient(Backward& back) {
  back.Give(0, back.Emit("max_pool2d_backward", {back.output_gradient(), back.input(0)},
                         {back.type(back.input(0))}, back.attributes()));
}

void AveragePoolGradient(Backward& back) {
  back.Give(0, back.Emit("avg_pool2d_backward", {back.output_gradient()},
                         {back.type(back.input(0))}, back.attributes()));
}

}  // namespace

std::vector<OpDefinition> ImageOps() {
  return {
      Convolution{.x = 0, .weight = 1, .y = 2}.Complete({.name = "conv2d",
                                                         .least_inputs = 2,
                                                         .most_inputs = 2,
                                                         .build = BuildConvolution,
                                                         .gradient = ConvolutionGradient}),
      Convolution{.x = 2, .weight = 1, .y = 0}.Complete({.name = "conv2d_backward_input"}),
      Convolution{.x = 1, .weight = 2, .y = 0}.Complete({.name = "conv2d_backward_weight"}),
      {.name = "max_pool2d",
       .build = BuildPool("max_pool2d"),
       .sharding = PoolSharding({}),
       .gradient = MaxPoolGradient,
       .widths = "g>g"},
      {.name = "max_pool2d_backward", .sharding = PoolSharding({{0}}), .widths = "g>g"},
      {.name = "avg_pool2d",
       .build = BuildPool("avg_pool2d"),
       .sharding = PoolSharding({{0}}),
       .gradient = AveragePoolGradient,
       .widths = "g>g"},
      {.name = "avg_pool2d_backward", .sharding = PoolSharding({{0}}), .widths = "g>g"},
  };
}

}  // namespace troupe
