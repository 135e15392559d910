// Losses, as a sum divided by a count that spans every rank and micro-batch. Each part of
// cross-entropy shards by itself, so a split vocabulary exchanges one number a token.

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

absl::StatusOr<ValueId> BuildCrossEntropy(Builder& builder, std::span<const ValueId> inputs,
                                          const Attributes& attributes) {
  const ValueId logits = inputs[0];
  const ValueId labels = inputs[1];
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs.first(1)));
  TROUPE_RETURN_IF_ERROR(RequireAxes(builder, logits, 1));
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, labels));
  const Shape& shape = builder.shape(logits);
  const Shape rows(shape.begin(), shape.end() - 1);
  if (builder.shape(labels) != rows) {
    return Refusal("the labels ", Describe(builder, labels), " must have shape ", ToString(rows),
                   ", that of the logits ", ToString(shape), " without their classes");
  }
  const double smoothing = attributes.Real("label_smoothing");
  if (!(smoothing >= 0 && smoothing <= 1)) {
    return Refusal("label_smoothing must be from 0 to 1, not ", smoothing);
  }
  const Attributes ignoring = {{"ignore_index", attributes.Integer("ignore_index", -100)}};
  const auto losses = [&](std::string_view kind, const Shape& result) {
    const ValueId log_sum_exp = builder.Reduce("log_sum_exp", logits, {std::ssize(rows)});
    return builder.Emit(kind, {logits, labels, log_sum_exp}, {{DType::kF32, result}},
                        Attributes(ignoring).Set("label_smoothing", smoothing));
  };
  if (attributes.Flag("per_token")) return losses("cross_entropy_tokens", rows);
  const ValueId count = builder.Emit("count_labels", {labels}, {{DType::kI64}}, ignoring);
  const ValueId divisor = builder.Emit("mean_divisor", {count}, {{DType::kF32}});
  const ValueId sum = smoothing == 0 ? losses("cross_entropy_sum", {})
                                     : builder.SumTo(losses("cross_entropy_tokens", rows), {});
  return builder.Binary("div", sum, divisor);
}

absl::StatusOr<ValueId> BuildSquaredError(Builder& builder, std::span<const ValueId> inputs,
                                          const Attributes& /*attributes*/) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  // Broadcasting [n, 1] against [n] would quietly compare every pair.
  if (builder.shape(inputs[0]) != builder.shape(inputs[1])) {
    return Refusal(Describe(builder, inputs[0]), " and ", Describe(builder, inputs[1]),
                   " must have one shape");
  }
  const ValueId error = builder.Binary("sub", inputs[0], inputs[1]);
  const ValueId sum = builder.SumTo(builder.Binary("mul", error, error), {});
  return builder.Scale(sum, 1 / static_cast<double>(ElementCount(builder.shape(error))));
}

// The backward kernel covers the path through log-sum-exp too.
void Gradient(Backward& back) {
  back.Give(0, back.Emit("cross_entropy_backward",
                         {back.output_gradient(), back.input(0), back.input(1), back.input(2)},
                         {back.type(back.input(0))}, back.attributes()));
}

// `operands` have '*' for the labels' axes, and 'c' for the classes.
auto Sharding(int labels_input, const std::vector<std::string>& operands) {
  return [=](const Graph& graph, const Node& node) {
    const std::string rows = AxisLabels(graph.shape(node.inputs[labels_input]).size());
    std::vector<std::string> labels = operands;
    for (std::string& operand : labels) {
      if (operand.starts_with('*')) operand.replace(0, 1, rows);
    }
    return ShardingRule{FactorsOf(labels)};
  };
}

ShardingRule BackwardSharding(const Graph& graph, const Node& node) {
  const bool per_token = !graph.shape(node.inputs[0]).empty();
  return Sharding(2, {per_token ? "*" : "", "*c", "*", "*_", "*c"})(graph, node);
}

auto AcceptedLabels(int logits_input) {
  return [=](const Graph& graph, const Node& node) {
    const int64_t classes =
        node.attributes.Integer("classes", graph.shape(node.inputs[logits_input]).back());
    return absl::StrCat("labels from 0 to ", classes - 1, ", or ",
                        node.attributes.Integer("ignore_index"), " to ignore one");
  };
}

}  // namespace

std::vector<OpDefinition> LossOps() {
  return {
      {.name = "cross_entropy", .least_inputs = 2, .most_inputs = 2, .build = BuildCrossEntropy},
      {.name = "mean_squared_error",
       .least_inputs = 2,
       .most_inputs = 2,
       .build = BuildSquaredError},
      {.name = "cross_entropy_sum",
       .sharding = Sharding(1, {"*c", "*", "*_", ""}),
       .gradient = Gradient,
       .accepts = AcceptedLabels(0),
       .widths = "ew>w"},
      {.name = "cross_entropy_tokens",
       .sharding = Sharding(1, {"*c", "*", "*_", "*"}),
       .gradient = Gradient,
       .accepts = AcceptedLabels(0),
       .widths = "ew>w"},
      {.name = "cross_entropy_backward",
       .sharding = BackwardSharding,
       .widths = "wew>e",
       .spare_input = 1},
      {.name = "cross_entropy_and_gradient",
       .accepts = AcceptedLabels(1),
       .widths = "we>ew",
       .spare_input = 1,
       .fused = true},
      {.name = "count_labels", .sharding = Sharding(0, {"*", ""})},
      {.name = "count_correct", .sharding = Sharding(1, {"*_", "*", ""}), .widths = "e>w"},
      {.name = "mean_divisor", .sharding = Sharding(0, {"", ""})},
  };
}

}  // namespace troupe
