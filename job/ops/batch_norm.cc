// Batch norm. In training its statistics span one micro-batch over all ranks, so it stays one node
// while micro-batches are cut, and then expands into sums that shard like any others.

#include <cmath>
#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

// The values that one channel's statistics are taken over.
double CountOf(const Shape& shape) {
  return static_cast<double>(shape[0] * ElementCount(std::span(shape).subspan(2)));
}

absl::Status Check(const Builder& builder, Inputs inputs, const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_RETURN_IF_ERROR(RequireAxes(builder, inputs[0], 2));
  const int64_t channels = builder.shape(inputs[0])[1];
  for (const ValueId input : inputs.subspan(1)) {
    if (builder.shape(input) == Shape{channels}) continue;
    return Refusal(Describe(builder, input), " must have shape [", channels, "], axis 1 of ",
                   Describe(builder, inputs[0]));
  }
  const double eps = attributes.Real("eps");
  const double momentum = attributes.Real("momentum");
  if (!(eps >= 0 && std::isfinite(eps))) return Refusal("eps must be 0 or more, not ", eps);
  if (momentum >= 0 && momentum <= 1) return absl::OkStatus();
  return Refusal("momentum must be from 0 to 1, not ", momentum);
}

absl::Status CheckRunning(const Builder& builder, ValueId value) {
  for (const Variable& variable : builder.graph().variables) {
    if (variable.value != value || variable.trained) continue;
    if (!variable.stored_as_bf16) return absl::OkStatus();
    return Refusal("training updates '", variable.names[0], "', so it must be F32");
  }
  return Refusal("training updates ", Describe(builder, value),
                 ", so it must be a frozen variable, and the op must be outside any loop");
}

absl::StatusOr<ValueId> Build(Builder& builder, Inputs inputs, Attributes attributes) {
  attributes.Set("eps", attributes.Real("eps", 1e-5));
  attributes.Set("momentum", attributes.Real("momentum", 0.1));
  TROUPE_RETURN_IF_ERROR(Check(builder, inputs, attributes));
  if (!builder.context().training || attributes.Flag("frozen")) {
    return builder.Map("batch_norm_apply", {inputs.begin(), inputs.end()}, std::move(attributes));
  }
  const TensorType& statistic = builder.type(inputs[1]);
  if (CountOf(builder.shape(inputs[0])) < 2) {
    return Refusal("training needs more than one value a channel, but x is ",
                   ToString(builder.shape(inputs[0])));
  }
  const ValueId y = builder.Emit("batch_norm", {inputs[0], inputs[1], inputs[2]},
                                 {builder.type(inputs[0]), statistic, statistic}, attributes);
  for (const int index : {0, 1}) {
    TROUPE_RETURN_IF_ERROR(CheckRunning(builder, inputs[3 + index]));
    builder.graph().effects.push_back(
        builder.Map("moving_average", {y + 1 + index, inputs[3 + index]},
                    {{"momentum", attributes.Real("momentum")}, {"factor", 1.0}}));
  }
  return builder.Map("identity", {y});
}

// The statistics that it gives are those for the running averages: the variance is unbiased.
std::vector<ValueId> Expand(Builder& builder, const Node& node) {
  const ValueId x = node.inputs[0];
  const TensorType& statistic = builder.type(node.inputs[1]);
  if (node.attributes.Flag("per_rank")) {
    const ValueId y = builder.Emit("local_batch_norm", node.inputs,
                                   {builder.type(x), statistic, statistic}, node.attributes);
    return {y, y + 1, y + 2};
  }
  const double count = CountOf(builder.shape(x));
  const ValueId mean = builder.Emit("channel_sum", {x}, {statistic}, {{"factor", 1 / count}});
  const ValueId variance =
      builder.Emit("channel_sum", {x, mean}, {statistic}, {{"factor", 1 / count}});
  const ValueId y = builder.Map(
      "batch_norm_apply", {x, node.inputs[1], node.inputs[2], mean, variance}, node.attributes);
  return {y, mean, builder.Scale(variance, count / std::max(count - 1, 1.0))};
}

void Gradient(Backward& back) {
  const TensorType& statistic = back.type(back.input(1));
  const ValueId first = back.Emit(
      "batch_norm_backward",
      {back.output_gradient(), back.input(0), back.input(1), back.output(1), back.output(2)},
      {back.type(back.input(0)), statistic, statistic}, back.attributes());
  for (int input = 0; input < 3; ++input) back.Give(input, first + input);
}

std::vector<ValueId> ExpandBackward(Builder& builder, const Node& node) {
  const ValueId dy = node.inputs[0];
  const ValueId x = node.inputs[1];
  const ValueId weight = node.inputs[2];
  const ValueId mean = node.inputs[3];
  const TensorType& statistic = builder.type(weight);
  if (node.attributes.Flag("per_rank")) {
    const ValueId dx = builder.Emit("local_batch_norm_backward", {dy, x, weight},
                                    {builder.type(x), statistic, statistic}, node.attributes);
    return {dx, dx + 1, dx + 2};
  }
  const double count = CountOf(builder.shape(x));
  const ValueId variance = builder.Scale(node.inputs[4], (count - 1) / count);
  const ValueId sums = builder.Emit("batch_norm_sums", {dy, x, mean, variance},
                                    {statistic, statistic}, node.attributes);
  // The input's gradient needs the sums whole. As gradients they stay partial, and join the others.
  const ValueId dx = builder.Map("batch_norm_input_gradient",
                                 {dy, x, weight, mean, variance, builder.Map("identity", {sums}),
                                  builder.Map("identity", {sums + 1})},
                                 Attributes(node.attributes).Set("factor", 1 / count));
  return {dx, sums, sums + 1};
}

// With given statistics. They can be trained too, like any input.
void ApplyGradient(Backward& back) {
  const ValueId dy = back.output_gradient();
  const ValueId weight = back.input(1);
  const ValueId variance = back.input(4);
  if (back.Wants(0)) {
    back.Give(0, back.Map("batch_norm_input_gradient",
                          {dy, back.input(0), weight, back.input(3), variance}, back.attributes()));
  }
  const TensorType& statistic = back.type(weight);
  const ValueId sums = back.Emit("batch_norm_sums", {dy, back.input(0), back.input(3), variance},
                                 {statistic, statistic}, back.attributes());
  back.Give(1, sums);
  back.Give(2, sums + 1);
  const ValueId spread =
      back.Binary("add", variance, back.Constant({}, back.attributes().Real("eps")));
  const auto term = [&](ValueId sum, ValueId divisor, double factor) {
    return back.Scale(back.Binary("div", back.Binary("mul", sum, weight), divisor), factor);
  };
  back.Give(3, term(sums + 1, back.Map("sqrt", {spread}), -1));
  back.Give(4, term(sums, spread, -0.5));
}

// Operands have x's axes, or only its channels. Of x's, the first `split_axes` can be split.
auto Sharding(size_t split_axes) {
  return [=](const Graph& graph, const Node& node) {
    std::vector<std::string> labels;
    for (const Shape* shape : graph.ShapesOf(node).shapes) {
      labels.push_back(shape->size() == 1 ? "B" : AxisLabels(std::min(split_axes, shape->size())));
      labels.back().resize(shape->size(), '_');
    }
    return ShardingRule{FactorsOf(labels)};
  };
}

}  // namespace

std::vector<OpDefinition> BatchNormOps() {
  return {
      {.name = "batch_norm",
       .least_inputs = 5,
       .most_inputs = 5,
       .build = Build,
       .sharding = Sharding(2),
       .expand = Expand,
       .gradient = Gradient},
      {.name = "batch_norm_backward", .sharding = Sharding(2), .expand = ExpandBackward},
      {.name = "channel_sum", .sharding = Sharding(kMaxAxes), .widths = "xw>w"},
      {.name = "batch_norm_apply",
       .sharding = Sharding(kMaxAxes),
       .gradient = ApplyGradient,
       .widths = "xw>x"},
      {.name = "batch_norm_sums", .sharding = Sharding(kMaxAxes), .widths = "xxw>w"},
      {.name = "batch_norm_input_gradient", .sharding = Sharding(kMaxAxes), .widths = "xxw>x"},
      {.name = "local_batch_norm", .sharding = Sharding(2), .widths = "xw>xw"},
      {.name = "local_batch_norm_backward", .sharding = Sharding(2), .widths = "xxw>xw"},
      {.name = "moving_average",
       .sharding = Sharding(1),
       .storage = OpDefinition::Storage::kInPlace},
  };
}

}  // namespace troupe
