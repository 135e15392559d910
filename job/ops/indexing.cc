// Reads and writes at positions that are known only at run time. The indexed axis stays whole.

#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

// The labels of a tensor of which any axis but the node's can be split.
std::string LabelsBeside(const Graph& graph, const Node& node) {
  std::string labels = AxisLabels(graph.shape(node.outputs[0]).size());
  labels[node.attributes.Integer("axis")] = '_';
  return labels;
}

absl::StatusOr<ValueId> BuildGather(Builder& builder, Inputs inputs, const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs[1]));
  const TensorType& type = builder.type(inputs[0]);
  const Shape& indices = builder.shape(inputs[1]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(attributes, type.shape));
  const auto refuse = [&](const auto&... why) {
    return Refusal("cannot gather ", Describe(builder, inputs[1]), " from ",
                   Describe(builder, inputs[0]), ": ", why...);
  };
  if (indices.size() != type.shape.size()) return refuse("they must have equally many axes");
  if (type.shape[axis] == 0 && ElementCount(indices) > 0) return refuse("axis ", axis, " is empty");
  ValueId x = inputs[0];
  for (int64_t other = 0; other < indices.size(); ++other) {
    if (other == axis || indices[other] == type.shape[other]) continue;
    if (indices[other] > type.shape[other]) return refuse("the indices are larger on axis ", other);
    x = builder.Slice(x, other, 0, indices[other]);
  }
  return builder.Emit("gather", {x, inputs[1]}, {{type.dtype, indices}}, {{"axis", axis}});
}

// The indices can be split along the indexed axis too.
ShardingRule GatherSharding(const Graph& graph, const Node& node) {
  const std::string all = AxisLabels(graph.shape(node.outputs[0]).size());
  return ForAnyDType({FactorsOf({LabelsBeside(graph, node), all, all}), {{0}}}, graph, node);
}

ShardingRule GatherBackwardSharding(const Graph& graph, const Node& node) {
  const std::string all = AxisLabels(graph.shape(node.outputs[0]).size());
  return {FactorsOf({all, all, LabelsBeside(graph, node)}), {{0}}};
}

void GatherGradient(Backward& back) {
  back.Give(0, back.Emit("gather_backward", {back.output_gradient(), back.input(1)},
                         {back.type(back.input(0))}, back.attributes()));
}

std::string AcceptedIndices(const Graph& graph, const Node& node) {
  const int64_t size = graph.shape(node.inputs[0])[node.attributes.Integer("axis")];
  return absl::StrCat("indices from 0 to ", size - 1);
}

absl::Status CheckStart(const Builder& builder, ValueId start) {
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, start));
  if (ElementCount(builder.shape(start)) == 1) return absl::OkStatus();
  return Refusal("the start ", Describe(builder, start), " must be one element");
}

absl::StatusOr<ValueId> BuildSlice(Builder& builder, Inputs inputs, const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(CheckStart(builder, inputs[1]));
  TensorType type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(attributes, type.shape));
  if (!attributes.Has("size")) return Refusal("needs a size, as in { axis: 0 size: 1 }");
  const int64_t size = attributes.Integer("size");
  if (size < 0 || size > type.shape[axis]) {
    return Refusal("cannot take ", size, " along axis ", axis, " of ", ToString(type.shape));
  }
  type.shape[axis] = size;
  return builder.Emit("dynamic_slice", {inputs[0], inputs[1]}, {std::move(type)}, {{"axis", axis}});
}

absl::StatusOr<ValueId> BuildUpdate(Builder& builder, Inputs inputs, const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(CheckStart(builder, inputs[2]));
  const TensorType& type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(attributes, type.shape));
  TensorType part = builder.type(inputs[1]);
  if (part.shape.size() == type.shape.size() && part.shape[axis] <= type.shape[axis]) {
    part.shape[axis] = type.shape[axis];
  }
  if (part.shape != type.shape || part.dtype != type.dtype) {
    return Refusal("cannot write ", Describe(builder, inputs[1]), " into ",
                   Describe(builder, inputs[0]), " along axis ", axis);
  }
  return builder.Map("dynamic_update", {inputs.begin(), inputs.end()}, {{"axis", axis}});
}

// The last input is the start, which every rank needs.
auto DynamicSharding(std::vector<int> linear_in) {
  return [linear_in = std::move(linear_in)](const Graph& graph, const Node& node) {
    std::vector<std::string> labels(node.inputs.size() + 1, LabelsBeside(graph, node));
    labels[node.inputs.size() - 1].clear();
    return ForAnyDType({FactorsOf(labels), {linear_in}}, graph, node);
  };
}

void SliceGradient(Backward& back) {
  const ValueId zeros = back.Constant(back.type(back.input(0)), 0);
  back.Give(0, back.Map("dynamic_update", {zeros, back.output_gradient(), back.input(1)},
                        back.attributes()));
}

// The part goes first, so that the other may overwrite the output's gradient.
void UpdateGradient(Backward& back) {
  const ValueId dy = back.output_gradient();
  const ValueId start = back.input(2);
  const TensorType& part = back.type(back.input(1));
  if (back.Wants(1))
    back.Give(1, back.Emit("dynamic_slice", {dy, start}, {part}, back.attributes()));
  if (back.Wants(0)) {
    back.Give(0,
              back.Map("dynamic_update", {dy, back.Constant(part, 0), start}, back.attributes()));
  }
}

std::string AcceptedStarts(const Graph& graph, const Node& node) {
  const int64_t axis = node.attributes.Integer("axis");
  const ValueId part = node.Is("dynamic_slice") ? node.outputs[0] : node.inputs[1];
  return absl::StrCat("a start from 0 to ",
                      graph.shape(node.inputs[0])[axis] - graph.shape(part)[axis]);
}

}  // namespace

std::vector<OpDefinition> IndexingOps() {
  return {
      {.name = "gather",
       .least_inputs = 2,
       .most_inputs = 2,
       .build = BuildGather,
       .sharding = GatherSharding,
       .gradient = GatherGradient,
       .accepts = AcceptedIndices},
      {.name = "gather_backward", .sharding = GatherBackwardSharding},
      {.name = "dynamic_slice",
       .least_inputs = 2,
       .most_inputs = 2,
       .build = BuildSlice,
       .sharding = DynamicSharding({0}),
       .gradient = SliceGradient,
       .accepts = AcceptedStarts},
      {.name = "dynamic_update",
       .least_inputs = 3,
       .most_inputs = 3,
       .build = BuildUpdate,
       .sharding = DynamicSharding({0, 1}),
       .gradient = UpdateGradient,
       .accepts = AcceptedStarts,
       .storage = OpDefinition::Storage::kMayOverwrite},
  };
}

}  // namespace troupe
