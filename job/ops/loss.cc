// Cross-entropy, as a sum over labels divided by their count. Each part shards by itself: a split
// vocabulary exchanges one number a token, and the count spans every rank and micro-batch.

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

absl::StatusOr<ValueId> Build(Builder& builder, std::span<const ValueId> inputs,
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
  const Attributes ignoring = {{"ignore_index", attributes.Integer("ignore_index", -100)}};
  const ValueId count = builder.Emit("count_labels", {labels}, {{DType::kI64}}, ignoring);
  const ValueId divisor = builder.Emit("mean_divisor", {count}, {{DType::kF32}});
  const ValueId log_sum_exp = builder.Reduce("log_sum_exp", logits, {std::ssize(rows)});
  const ValueId sum =
      builder.Emit("cross_entropy_sum", {logits, labels, log_sum_exp}, {{DType::kF32}}, ignoring);
  return builder.Binary("div", sum, divisor);
}

// The backward kernel covers the path through log-sum-exp too.
void SumGradient(Backward& back) {
  back.Give(0, back.Emit("cross_entropy_backward",
                         {back.output_gradient(), back.input(0), back.input(1), back.input(2)},
                         {back.type(back.input(0))}, back.attributes()));
}

// `operands` have '*' for the labels' axes, and 'c' for the classes.
auto Sharding(int labels_input, std::vector<std::string> operands) {
  return [=](const Graph& graph, const Node& node) {
    const std::string rows = AxisLabels(graph.shape(node.inputs[labels_input]).size());
    std::vector<std::string> labels = operands;
    for (std::string& operand : labels) {
      if (operand.starts_with('*')) operand.replace(0, 1, rows);
    }
    return ShardingRule{FactorsOf(labels)};
  };
}

}  // namespace

std::vector<OpDefinition> LossOps() {
  return {
      {.name = "cross_entropy", .least_inputs = 2, .most_inputs = 2, .build = Build},
      {.name = "cross_entropy_sum",
       .sharding = Sharding(1, {"*c", "*", "*_", ""}),
       .gradient = SumGradient,
       .accepts =
           [](const Graph& graph, const Node& node) {
             return absl::StrCat("labels from 0 to ", graph.shape(node.inputs[0]).back() - 1,
                                 ", or ", node.attributes.Integer("ignore_index"),
                                 " to ignore one");
           }},
      {.name = "cross_entropy_backward", .sharding = Sharding(2, {"", "*c", "*", "*_", "*c"})},
      {.name = "count_labels", .sharding = Sharding(0, {"*", ""})},
      {.name = "count_correct", .sharding = Sharding(1, {"*_", "*", ""})},
      {.name = "mean_divisor", .sharding = Sharding(0, {"", ""})},
  };
}

}  // namespace troupe
