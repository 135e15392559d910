// Reads and writes at positions that are known only at run time. The indexed axis stays whole.

#include "job/kinds/indexing.h"

#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

// The labels of a tensor of which any axis but the node's can be split.
std::string LabelsBeside(const Graph& graph, const Node& node) {
  std::string labels = AxisLabels(graph.shape(node.outputs[0]).size());
  const auto* gather = node.op.If<ops::Gather>();
  labels[gather != nullptr ? gather->axis : node.op.As<ops::DynamicSlice>().axis] = '_';
  return labels;
}

absl::StatusOr<ValueId> BuildGather(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs[1]));
  const TensorType& type = builder.type(inputs[0]);
  const Shape& indices = builder.shape(inputs[1]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(op.gather(), type.shape));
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
  return builder.Emit(ops::kGather({axis, type.shape[axis]}), {x, inputs[1]});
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
  back.Give(0, back.Emit(ops::kGatherBackward(back.attributes<ops::Gather>()),
                         {back.output_gradient(), back.input(1)}));
}

absl::StatusOr<ValueId> BuildScatter(Builder& builder, Inputs inputs, const proto::Op& op) {
  const proto::Scatter& written = op.scatter();
  if (written.add()) TROUPE_RETURN_IF_ERROR(RequireNumber(builder, inputs[0]));
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs[1]));
  const TensorType& type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(written, type.shape));
  if (builder.shape(inputs[1]) != type.shape) {
    return Refusal(Describe(builder, inputs[1]), " must have an index for each element of ",
                   Describe(builder, inputs[0]));
  }
  if (!written.has_size() || (written.size() == 0 && ElementCount(type.shape) > 0))
    return Refusal("needs a size above 0, as in { axis: 0 size: 10 }");
  TROUPE_RETURN_IF_ERROR(CheckShape(WithSize(type, axis, written.size()).shape));
  return builder.Emit(
      (written.add() ? ops::kGatherBackward : ops::kScatter)({axis, written.size()}),
      {inputs[0], inputs[1]});
}

// Which element is the last with its index is known only along the whole axis.
ShardingRule ScatterSharding(const Graph& graph, const Node& node) {
  const std::string labels = LabelsBeside(graph, node);
  return ForAnyDType({FactorsOf({labels, labels, labels}), {{0}}}, graph, node);
}

void ScatterGradient(Backward& back) {
  back.Give(0, back.Emit(ops::kGather(back.attributes<ops::Gather>()),
                         {back.output_gradient(), back.input(1)}));
}

std::string AcceptedIndices(const Graph& /*graph*/, const Node& node) {
  return absl::StrCat("indices from 0 to ", node.op.As<ops::Gather>().size - 1);
}

absl::Status CheckStart(const Builder& builder, ValueId start) {
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, start));
  if (ElementCount(builder.shape(start)) == 1) return absl::OkStatus();
  return Refusal("the start ", Describe(builder, start), " must be one element");
}

absl::StatusOr<ValueId> BuildDynamicSlice(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(CheckStart(builder, inputs[1]));
  const TensorType& type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(op.dynamic_slice(), type.shape));
  if (!op.dynamic_slice().has_size()) return Refusal("needs a size, as in { axis: 0 size: 1 }");
  const int64_t size = op.dynamic_slice().size();
  if (size < 0 || size > type.shape[axis]) {
    return Refusal("cannot take ", size, " along axis ", axis, " of ", ToString(type.shape));
  }

  return builder.Emit(ops::kDynamicSlice({axis, size}), {inputs[0], inputs[1]});
}

absl::StatusOr<ValueId> BuildUpdate(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(CheckStart(builder, inputs[2]));
  const TensorType& type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(op.dynamic_update(), type.shape));
  TensorType part = builder.type(inputs[1]);
  if (part.shape.size() == type.shape.size() && part.shape[axis] <= type.shape[axis]) {
    part.shape[axis] = type.shape[axis];
  }
  if (part.shape != type.shape || part.dtype != type.dtype) {
    return Refusal("cannot write ", Describe(builder, inputs[1]), " into ",
                   Describe(builder, inputs[0]), " along axis ", axis);
  }
  return builder.Emit(ops::kDynamicUpdate({axis, builder.shape(inputs[1])[axis]}),
                      {inputs.begin(), inputs.end()});
}

// The last input is the start, which every rank needs.
auto DynamicSharding(std::vector<int> linear_in) {
  return [linear_in = std::move(linear_in)](const Graph& graph, const Node& node) {
    std::vector<std::string> labels(node.inputs.size() + 1, LabelsBeside(graph, node));
    labels[node.inputs.size() - 1].clear();
    return ForAnyDType({FactorsOf(labels), {linear_in}}, graph, node);
  };
}

void DynamicSliceGradient(Backward& back) {
  const ValueId zeros = back.Constant(back.type(back.input(0)), 0);
  back.Give(0, back.Emit(ops::kDynamicUpdate(back.attributes<ops::DynamicSlice>()),
                         {zeros, back.output_gradient(), back.input(1)}));
}

// The part goes first, so that the other may overwrite the output's gradient.
void UpdateGradient(Backward& back) {
  const ValueId dy = back.output_gradient();
  const ValueId start = back.input(2);
  const TensorType& part = back.type(back.input(1));
  if (back.Wants(1))
    back.Give(1, back.Emit(ops::kDynamicSlice(back.attributes<ops::DynamicSlice>()), {dy, start}));
  if (back.Wants(0)) {
    back.Give(0, back.Emit(ops::kDynamicUpdate(back.attributes<ops::DynamicSlice>()),
                           {dy, back.Constant(part, 0), start}));
  }
}

std::string AcceptedStarts(const Graph& graph, const Node& node) {
  const auto [axis, size] = node.op.As<ops::DynamicSlice>();
  return absl::StrCat("a start from 0 to ", graph.shape(node.inputs[0])[axis] - size);
}

Inferred InferGather(const Op& op, const InputTypes& inputs) {
  const auto [axis, size] = op.As<ops::Gather>();
  if (!IsInteger(inputs[1].dtype) || !HasAxis(inputs.shape(1), axis)) return std::nullopt;
  return OneIf(WithSize(inputs[1], axis, size).shape == inputs.shape(0),
               {inputs[0].dtype, inputs.shape(1)});
}

Inferred InferScatter(const Op& op, const InputTypes& inputs) {
  const auto [axis, size] = op.As<ops::Gather>();
  if (!IsInteger(inputs[1].dtype) || !HasAxis(inputs.shape(0), axis)) return std::nullopt;
  return OneIf(inputs.shape(0) == inputs.shape(1), WithSize(inputs[0], axis, size));
}

// The part's type. The start is the last input.
Inferred InferDynamicSlice(const Op& op, const InputTypes& inputs) {
  const auto [axis, size] = op.As<ops::DynamicSlice>();
  const TensorType& start = inputs[inputs.size() - 1];
  if (!IsInteger(start.dtype) || ElementCount(start.shape) != 1 || !HasAxis(inputs.shape(0), axis))
    return std::nullopt;
  return OneIf(size >= 0 && size <= inputs.shape(0)[axis], WithSize(inputs[0], axis, size));
}

Inferred InferDynamicUpdate(const Op& op, const InputTypes& inputs) {
  const Inferred part = InferDynamicSlice(op, inputs);
  return OneIf(part && SameType(part->front(), inputs[1]), inputs[0]);
}

}  // namespace

void DefineIndexingOps(OpTable& table) {
  table.Define(proto::Op::kGather, {2, 2, BuildGather});
  table.Define(ops::kGather, {.inputs = 2,
                              .infer = InferGather,
                              .sharding = GatherSharding,
                              .gradient = GatherGradient,
                              .accepts = AcceptedIndices});
  table.Define(proto::Op::kScatter, {2, 2, BuildScatter});
  OpDefinition scatter = {.inputs = 2,
                          .infer = InferScatter,
                          .sharding = ScatterSharding,
                          .gradient = ScatterGradient,
                          .accepts = AcceptedIndices};
  table.Define(ops::kScatter, scatter);
  scatter.sharding = GatherBackwardSharding;
  table.Define(ops::kGatherBackward, std::move(scatter));
  table.Define(proto::Op::kDynamicSlice, {2, 2, BuildDynamicSlice});
  table.Define(ops::kDynamicSlice, {.inputs = 2,
                                    .infer = InferDynamicSlice,
                                    .sharding = DynamicSharding({0}),
                                    .gradient = DynamicSliceGradient,
                                    .accepts = AcceptedStarts});
  table.Define(proto::Op::kDynamicUpdate, {3, 3, BuildUpdate});
  table.Define(ops::kDynamicUpdate, {.inputs = 3,
                                     .infer = InferDynamicUpdate,
                                     .sharding = DynamicSharding({0, 1}),
                                     .gradient = UpdateGradient,
                                     .accepts = AcceptedStarts,
                                     .storage = OpDefinition::Storage::kMayOverwrite});
}

}  // namespace troupe
