// Softmax, layer norm and RMS norm: ops that need one whole axis.

#include <cmath>
#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

absl::StatusOr<ValueId> BuildSoftmax(Builder& builder, Inputs inputs,
                                     const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(attributes, builder.shape(inputs[0])));
  return builder.Map("softmax", {inputs[0]}, {{"axis", axis}});
}

ShardingRule SoftmaxSharding(const Graph& graph, const Node& node) {
  return {FactorsBeside(node.attributes.Integer("axis"), graph, node)};
}

// A norm's outputs are its result and `statistics` values for each row, which its gradient reads.
struct Norm {
  std::string_view name;
  std::string_view backward;
  int statistics = 0;
  int most_inputs = 0;

  absl::StatusOr<ValueId> Build(Builder& builder, Inputs inputs,
                                const Attributes& attributes) const {
    TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
    TROUPE_RETURN_IF_ERROR(RequireAxes(builder, inputs[0], 1));
    const Shape& shape = builder.shape(inputs[0]);
    for (const ValueId parameter : inputs.subspan(1)) {
      if (builder.shape(parameter) != Shape{shape.back()}) {
        return Refusal(Describe(builder, parameter), " must have shape [", shape.back(),
                       "], the last axis of ", Describe(builder, inputs[0]));
      }
    }
    const double eps = attributes.Real("eps", 1e-5);
    if (!(eps >= 0 && std::isfinite(eps))) return Refusal("eps must be 0 or more, not ", eps);
    std::vector<TensorType> outputs = {builder.type(inputs[0])};
    outputs.resize(1 + statistics, {DType::kF32, {shape.begin(), shape.end() - 1}});
    return builder.Emit(name, {inputs.begin(), inputs.end()}, std::move(outputs), {{"eps", eps}});
  }

  void Gradient(Backward& back) const {
    const Node& forward = back.forward();
    std::vector<ValueId> inputs = {back.output_gradient(), back.input(0), back.input(1)};
    inputs.insert(inputs.end(), forward.outputs.begin() + 1, forward.outputs.end());
    std::vector<TensorType> outputs;
    for (const ValueId input : forward.inputs) outputs.push_back(back.type(input));
    const ValueId first = back.Emit(backward, std::move(inputs), std::move(outputs));
    for (int input = 0; input < forward.inputs.size(); ++input) back.Give(input, first + input);
  }

  ShardingRule Sharding(const Graph& graph, const Node& node) const {
    const std::string rows = AxisLabels(graph.shape(node.inputs[0]).size() - 1);
    std::vector<std::string> labels = {rows + "_"};
    labels.resize(node.inputs.size(), "_");
    labels.push_back(rows + "_");
    labels.resize(labels.size() + statistics, rows);
    return {FactorsOf(labels)};
  }

  ShardingRule BackwardSharding(const Graph& graph, const Node& node) const {
    const std::string rows = AxisLabels(graph.shape(node.inputs[0]).size() - 1);
    std::vector<std::string> labels = {rows + "_", rows + "_", "_"};
    labels.resize(labels.size() + statistics, rows);
    labels.push_back(rows + "_");
    labels.resize(node.inputs.size() + node.outputs.size(), "_");
    return {FactorsOf(labels), {{0}}};
  }
};

}  // namespace

std::vector<OpDefinition> NormalizationOps() {
  std::vector<OpDefinition> ops = {
      {.name = "softmax",
       .build = BuildSoftmax,
       .sharding = SoftmaxSharding,
       .gradient =
           [](Backward& back) {
             back.Give(0, back.Map("softmax_backward", {back.output_gradient(), back.output()},
                                   back.attributes()));
           }},
      {.name = "softmax_backward",
       .sharding =
           [](const Graph& graph, const Node& node) {
             return ShardingRule{SoftmaxSharding(graph, node).factors, {{0}}};
           }},
  };
  for (const Norm& norm : {Norm{"layer_norm", "layer_norm_backward", 2, 3},
                           Norm{"rms_norm", "rms_norm_backward", 1, 2}}) {
    ops.push_back({.name = norm.name,
                   .least_inputs = 2,
                   .most_inputs = norm.most_inputs,
                   .build = std::bind_front(&Norm::Build, norm),
                   .sharding = std::bind_front(&Norm::Sharding, norm),
                   .gradient = std::bind_front(&Norm::Gradient, norm),
                   .widths = "ew>ew"});
    ops.push_back({.name = norm.backward,
                   .sharding = std::bind_front(&Norm::BackwardSharding, norm),
                   .widths = "eew>ew"});
  }
  return ops;
}

}  // namespace troupe
