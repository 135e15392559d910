// Convolution and pooling: a window that slides over images. Samples and channels can be split.
// Height and width cannot, because windows would cross the cuts.

#include "job/kinds/images.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>

#include "job/kinds/cpu_workspace.h"
#include "job/kinds/gpu_workspace.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

constexpr std::string_view kImageAxes = "[samples, channels, height, width]";

// A field with a value for the height and one for the width.
absl::StatusOr<Shape> Pair(std::string_view name,
                           const google::protobuf::RepeatedField<int64_t>& field, int64_t least,
                           const Shape& fallback) {
  constexpr int64_t kMost = int64_t{1} << 24;  // The libraries take these as 32-bit integers.
  const Shape pair = field.empty() ? fallback : ShapeFrom(field);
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

// `shape` with the number of windows in place of its height and width.
absl::StatusOr<Shape> SlideOver(const ops::Window& window, const Shape& shape) {
  const auto& [size, stride, padding, dilation] = window;
  Shape result = shape;
  for (const int axis : {0, 1}) {
    const int64_t last = shape[2 + axis] + 2 * padding[axis] - 1;
    if (size[axis] - 1 > last / dilation[axis]) {
      return Refusal("a window of ", ToString(size), " with dilation ", ToString(dilation),
                     " does not fit in ", ToString(shape), " with padding ", ToString(padding));
    }
    result[2 + axis] = (last - (size[axis] - 1) * dilation[axis]) / stride[axis] + 1;
  }
  return result;
}

// An image's shape with the channels as axis 1, from how it is stored, and back.
Shape ChannelsFirst(const Shape& stored, bool channels_last) {
  return channels_last ? Shape{stored[0], stored[3], stored[1], stored[2]} : stored;
}
Shape Stored(const Shape& shape, bool channels_last) {
  return channels_last ? Shape{shape[0], shape[2], shape[3], shape[1]} : shape;
}

bool AreImages(const InputTypes& inputs) {
  return AllFloat(inputs) && inputs.shape(0).size() == 4 &&
         inputs.shape(inputs.size() - 1).size() == 4;
}

// What convolutions and poolings have in common.
template <typename Attributes>
OpDefinition OnImages(OpDefinition definition) {
  definition.precisions = {{Precision::kBF16OnGpu}, {Precision::kBF16OnGpu}};
  definition.to_channels_last = [](Op& op) { op.Edit<Attributes>().channels_last = true; };
  definition.is_fused = [](const Op& op) { return op.As<Attributes>().channels_last; };
  return definition;
}

// `written` is a convolution or a transposed one.
template <typename Written>
absl::StatusOr<ops::Window> WindowOf(const Written& written, const Shape& weight) {
  ops::Window window{.size = {weight[2], weight[3]}};
  TROUPE_ASSIGN_OR_RETURN(window.stride, Pair("stride", written.stride(), 1, {1, 1}));
  TROUPE_ASSIGN_OR_RETURN(window.padding, Pair("padding", written.padding(), 0, {0, 0}));
  TROUPE_ASSIGN_OR_RETURN(window.dilation, Pair("dilation", written.dilation(), 1, {1, 1}));
  return window;
}

absl::StatusOr<ValueId> BuildConvolution(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_RETURN_IF_ERROR(RequireImages(builder, inputs[0], kImageAxes));
  TROUPE_RETURN_IF_ERROR(
      RequireImages(builder, inputs[1], "[outputs, channels / groups, height, width]"));
  const Shape& x = builder.shape(inputs[0]);
  const Shape& weight = builder.shape(inputs[1]);
  const proto::Conv2d& written = op.conv2d();
  const int64_t groups = written.groups() != 0 ? written.groups() : 1;
  if (groups < 1 || x[1] % groups != 0 || weight[0] % groups != 0) {
    return Refusal("cannot cut ", x[1], " channels and ", weight[0], " outputs into ", groups,
                   " groups");
  }
  if (weight[1] != x[1] / groups) {
    return Refusal("axis 1 of the weight ", Describe(builder, inputs[1]), " must be ",
                   x[1] / groups, ", the channels of ", groups == 1 ? "" : "a group of ",
                   Describe(builder, inputs[0]));
  }
  TROUPE_ASSIGN_OR_RETURN(const ops::Window window, WindowOf(written, weight));
  TROUPE_RETURN_IF_ERROR(SlideOver(window, x).status());
  return builder.Emit(ops::kConv2d({window, {x[2], x[3]}, groups}), {inputs[0], inputs[1]});
}

void ConvolutionGradient(Backward& back) {
  const ValueId x = back.input(0);
  const ValueId weight = back.input(1);
  const ValueId dy = back.output_gradient();
  // The weight goes first: its reduction can then overlap the other convolution.
  if (back.Wants(1)) {
    back.Give(1,
              back.Emit(ops::kConv2dBackwardWeight(back.attributes<ops::Convolution>()), {dy, x}));
  }
  if (back.Wants(0)) {
    back.Give(
        0, back.Emit(ops::kConv2dBackwardInput(back.attributes<ops::Convolution>()), {dy, weight}));
  }
}

// It is the input's gradient of the convolution that takes its result back to x's shape.
absl::StatusOr<ValueId> BuildTransposed(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_RETURN_IF_ERROR(RequireImages(builder, inputs[0], kImageAxes));
  TROUPE_RETURN_IF_ERROR(
      RequireImages(builder, inputs[1], "[channels, outputs / groups, height, width]"));
  const Shape& x = builder.shape(inputs[0]);
  const Shape& weight = builder.shape(inputs[1]);
  const proto::ConvTranspose2d& written = op.conv_transpose2d();
  const int64_t groups = written.groups() != 0 ? written.groups() : 1;
  if (groups < 1 || groups > x[1] || x[1] % groups != 0)
    return Refusal("cannot cut ", x[1], " channels into ", groups, " groups");
  if (weight[0] != x[1]) {
    return Refusal("axis 0 of the weight ", Describe(builder, inputs[1]), " must be ", x[1],
                   ", the channels of ", Describe(builder, inputs[0]));
  }
  TROUPE_ASSIGN_OR_RETURN(const ops::Window window, WindowOf(written, weight));
  TROUPE_ASSIGN_OR_RETURN(Shape image, Pair("output_padding", written.output_padding(), 0, {0, 0}));
  for (const int axis : {0, 1}) {
    if (image[axis] >= window.stride[axis])
      return Refusal("output_padding must be below the stride");
    TROUPE_RETURN_IF_ERROR(CheckShape({x[2 + axis], window.stride[axis]}));
    TROUPE_RETURN_IF_ERROR(CheckShape({window.size[axis], window.dilation[axis]}));
    image[axis] += (x[2 + axis] - 1) * window.stride[axis] +
                   (window.size[axis] - 1) * window.dilation[axis] + 1 - 2 * window.padding[axis];
    if (image[axis] < 1) return Refusal("padding ", ToString(window.padding), " leaves nothing");
  }
  return builder.Emit(ops::kConv2dBackwardInput({window, image, groups}), {inputs[0], inputs[1]});
}

void TransposedGradient(Backward& back) {
  const auto& convolution = back.attributes<ops::Convolution>();
  const ValueId dy = back.output_gradient();
  if (back.Wants(1))
    back.Give(1, back.Emit(ops::kConv2dBackwardWeight(convolution), {back.input(0), dy}));
  if (back.Wants(0)) back.Give(0, back.Emit(ops::kConv2d(convolution), {dy, back.input(1)}));
}

int64_t CudnnWorkspace(const Op& op, std::span<const TensorType> operands) {
  if (operands[0].dtype == DType::kF32 && !op.As<ops::Convolution>().mode.tf32) return 0;
  const bool channels_last = op.As<ops::Convolution>().channels_last;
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

  Inferred Infer(const Op& op, const InputTypes& inputs) const {
    const auto& [window, image, groups, mode, channels_last] = op.As<ops::Convolution>();
    if (!AreImages(inputs)) return std::nullopt;
    // The inputs give the samples, channels and outputs, and so all three shapes.
    const std::array given = {ChannelsFirst(inputs.shape(0), channels_last),
                              ChannelsFirst(inputs.shape(1), channels_last)};
    const int64_t channels = x < 2 ? given[x][1] : given[weight][1] * groups;
    const int64_t outputs = y < 2 ? given[y][1] : given[weight][0];
    std::array<Shape, 3> shapes;
    shapes[x] = {given[0][0], channels, image[0], image[1]};
    shapes[weight] = {outputs, channels / groups, window.size[0], window.size[1]};
    shapes[y] = SlideOver(window, shapes[x]).value_or(Shape());
    if (shapes[y].empty() || channels % groups != 0 || outputs % groups != 0) return std::nullopt;
    shapes[y][1] = outputs;
    return OneIf(shapes[0] == given[0] && shapes[1] == given[1],
                 {inputs[0].dtype, Stored(shapes[2], channels_last)});
  }

  // Of the attributes, a split can change only the number of groups.
  void CountGroups(Op& op, const OperandShapes& operands) const {
    const int64_t in_group = (*operands.shapes[weight])[1];
    if (in_group > 0) op.Edit<ops::Convolution>().groups = (*operands.shapes[x])[1] / in_group;
  }

  double Flops(const Op& /*op*/, std::span<const Shape> shapes) const {
    return 2.0 * static_cast<double>(ElementCount(shapes[y])) *
           static_cast<double>(ElementCount(std::span(shapes[weight]).subspan(1)));
  }

  int64_t Workspace(const Op& op, std::span<const TensorType> operands, DeviceKind device) const {
    if (device == DeviceKind::kCuda) return CudnnWorkspace(op, operands);
    const Shape& image = operands[x].shape;
    return WinogradWorkspaceOf(op.As<ops::Convolution>(), image[0], image[3], operands[y].shape[3])
        .bytes();
  }

  OpDefinition Definition(void (*gradient)(Backward&) = nullptr) const {
    return OnImages<ops::Convolution>({.inputs = 2,
                                       .infer = std::bind_front(&Convolution::Infer, *this),
                                       .resize = std::bind_front(&Convolution::CountGroups, *this),
                                       .sharding = std::bind_front(&Convolution::Sharding, *this),
                                       .gradient = gradient,
                                       .flops = std::bind_front(&Convolution::Flops, *this),
                                       .workspace = std::bind_front(&Convolution::Workspace, *this),
                                       .math_mode = Field<&ops::Convolution::mode>,
                                       .prefers_channels_last = true});
  }
};

absl::StatusOr<ValueId> BuildPool(Builder& builder, Inputs inputs, ops::Kind<ops::Pooling> kind,
                                  const proto::Pool2d& written) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_RETURN_IF_ERROR(RequireImages(builder, inputs[0], kImageAxes));
  ops::Window window;
  TROUPE_ASSIGN_OR_RETURN(window.size, Pair("kernel", written.kernel(), 1, {}));
  TROUPE_ASSIGN_OR_RETURN(window.stride, Pair("stride", written.stride(), 1, window.size));
  TROUPE_ASSIGN_OR_RETURN(window.padding, Pair("padding", written.padding(), 0, {0, 0}));
  // So that no window holds only padding.
  if (window.padding[0] > window.size[0] / 2 || window.padding[1] > window.size[1] / 2) {
    return Refusal("padding ", ToString(window.padding), " must be at most half the kernel ",
                   ToString(window.size));
  }
  const Shape& x = builder.shape(inputs[0]);
  TROUPE_RETURN_IF_ERROR(SlideOver(window, x).status());
  return builder.Emit(kind({window, {x[2], x[3]}}), {inputs[0]});
}

// The types of x and y, with the samples and channels of the first input.
Inferred PooledTypes(const Op& op, const InputTypes& inputs) {
  const auto& [window, image, channels_last] = op.As<ops::Pooling>();
  if (!AreImages(inputs)) return std::nullopt;
  const Shape first = ChannelsFirst(inputs.shape(0), channels_last);
  const Shape x = {first[0], first[1], image[0], image[1]};
  const absl::StatusOr<Shape> y = SlideOver(window, x);
  if (!y.ok()) return std::nullopt;
  return OutputTypes{{inputs[0].dtype, Stored(x, channels_last)},
                     {inputs[0].dtype, Stored(*y, channels_last)}};
}

Inferred InferPool(const Op& op, const InputTypes& inputs) {
  const Inferred types = PooledTypes(op, inputs);
  return types ? OneIf(inputs[0] == (*types)[0], (*types)[1]) : std::nullopt;
}

Inferred InferPoolBackward(const Op& op, const InputTypes& inputs) {
  const Inferred types = PooledTypes(op, inputs);
  if (!types || inputs[0] != (*types)[1]) return std::nullopt;
  return OneIf(inputs.size() == 1 || SameType(inputs[1], (*types)[0]), (*types)[0]);
}

auto PoolSharding(std::vector<std::vector<int>> linear_in) {
  return [linear_in = std::move(linear_in)](const Graph&, const Node& node) {
    return ShardingRule{FactorsOf(std::vector<std::string>(node.inputs.size() + 1, "nc")),
                        linear_in};
  };
}

void MaxPoolGradient(Backward& back) {
  back.Give(0, back.Emit(ops::kMaxPool2dBackward(back.attributes<ops::Pooling>()),
                         {back.output_gradient(), back.input(0)}));
}

void AveragePoolGradient(Backward& back) {
  back.Give(0, back.Emit(ops::kAvgPool2dBackward(back.attributes<ops::Pooling>()),
                         {back.output_gradient()}));
}

}  // namespace

void DefineImageOps(OpTable& table) {
  table.Define(proto::Op::kConv2D, {2, 2, BuildConvolution});
  table.Define(ops::kConv2d,
               Convolution{.x = 0, .weight = 1, .y = 2}.Definition(ConvolutionGradient));
  table.Define(proto::Op::kConvTranspose2D, {2, 2, BuildTransposed});
  table.Define(ops::kConv2dBackwardInput,
               Convolution{.x = 2, .weight = 1, .y = 0}.Definition(TransposedGradient));
  table.Define(ops::kConv2dBackwardWeight, Convolution{.x = 1, .weight = 2, .y = 0}.Definition());

  table.Define(proto::Op::kMaxPool2D,
               {.build = [](Builder& builder, Inputs inputs, const proto::Op& op) {
                 return BuildPool(builder, inputs, ops::kMaxPool2d, op.max_pool2d());
               }});
  table.Define(proto::Op::kAvgPool2D,
               {.build = [](Builder& builder, Inputs inputs, const proto::Op& op) {
                 return BuildPool(builder, inputs, ops::kAvgPool2d, op.avg_pool2d());
               }});
  table.Define(ops::kMaxPool2d, OnImages<ops::Pooling>({.infer = InferPool,
                                                        .sharding = PoolSharding({}),
                                                        .gradient = MaxPoolGradient}));
  table.Define(ops::kMaxPool2dBackward,
               OnImages<ops::Pooling>(
                   {.inputs = 2, .infer = InferPoolBackward, .sharding = PoolSharding({{0}})}));
  table.Define(ops::kAvgPool2d, OnImages<ops::Pooling>({.infer = InferPool,
                                                        .sharding = PoolSharding({{0}}),
                                                        .gradient = AveragePoolGradient}));
  table.Define(ops::kAvgPool2dBackward, OnImages<ops::Pooling>({.infer = InferPoolBackward,
                                                                .sharding = PoolSharding({{0}})}));
}

}  // namespace troupe
