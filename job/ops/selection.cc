// Ops that pick positions along an axis. In the graph they keep that axis, even for one position.

#include <cmath>
#include <utility>

#include "job/kinds/reductions.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

int64_t AxisOf(const Op& op, const Shape& x) {
  return op.Is(ops::kArgmax) ? op.As<ops::Axis>().axis : std::ssize(x) - 1;
}

Inferred InferSelection(const Op& op, const InputTypes& inputs) {
  const int64_t axis = AxisOf(op, inputs.shape(0));
  if (!HasAxis(inputs.shape(0), axis)) return std::nullopt;
  const auto* argsort = op.If<ops::Argsort>();
  return One(
      WithSize({DType::kI64, inputs.shape(0)}, axis, argsort != nullptr ? argsort->count : 1));
}

absl::StatusOr<ValueId> Pick(Builder& builder, const Op& op, ValueId x, bool keep_axis) {
  const int64_t axis = AxisOf(op, builder.shape(x));
  Shape shape = builder.shape(x);
  if (shape[axis] == 0) return Refusal("axis ", axis, " of ", Describe(builder, x), " is empty");

  const ValueId picked = builder.Emit(op, {x});
  if (keep_axis) return picked;
  shape.erase(shape.begin() + axis);
  return builder.Reshape(picked, std::move(shape));
}

absl::StatusOr<ValueId> BuildArgmax(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireNumber(builder, inputs[0]));
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(op.argmax(), builder.shape(inputs[0])));
  return Pick(builder, ops::kArgmax({axis}), inputs[0], op.argmax().keep_dims());
}

absl::StatusOr<ValueId> BuildArgsort(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireNumber(builder, inputs[0]));
  TROUPE_RETURN_IF_ERROR(RequireAxes(builder, inputs[0], 1));
  const int64_t size = builder.shape(inputs[0]).back();
  const int64_t count = op.argsort().has_count() ? op.argsort().count() : size;
  if (count < 0 || count > size)
    return Refusal("cannot take ", count, " along the last axis of ", Describe(builder, inputs[0]));
  return builder.Emit(ops::kArgsort({count, op.argsort().descending()}), {inputs[0]});
}

absl::StatusOr<ValueId> BuildSample(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_RETURN_IF_ERROR(RequireAxes(builder, inputs[0], 1));
  const double temperature = op.sample().has_temperature() ? op.sample().temperature() : 1;
  const int64_t top_k = op.sample().top_k();
  if (!(temperature >= 0 && std::isfinite(temperature))) {
    return Refusal("temperature must be 0 or more, not ", temperature);
  }
  if (top_k < 0) return Refusal("top_k must be 0 or more, not ", top_k);
  const Shape& shape = builder.shape(inputs[0]);
  if (temperature == 0)
    return Pick(builder, ops::kArgmax({std::ssize(shape) - 1}), inputs[0], false);
  return Pick(builder,
              ops::kSample({temperature, top_k < shape.back() ? top_k : 0, builder.Random()}),
              inputs[0], false);
}

ShardingRule SelectionSharding(const Graph& graph, const Node& node) {
  return {FactorsBeside(AxisOf(node.op, graph.shape(node.inputs[0])), graph, node)};
}

}  // namespace

void DefineSelectionOps(OpTable& table) {
  table.Define(proto::Op::kArgmax, {.build = BuildArgmax});
  table.Define(ops::kArgmax, {.infer = InferSelection, .sharding = SelectionSharding});
  table.Define(proto::Op::kArgsort, {.build = BuildArgsort});
  table.Define(ops::kArgsort, {.infer = InferSelection, .sharding = SelectionSharding});
  table.Define(proto::Op::kSample, {.build = BuildSample});
  table.Define(ops::kSample, {.infer = InferSelection,
                              .sharding = SelectionSharding,
                              .random = Field<&ops::Sample::random>,
                              .reads_step = Always});
}

}  // namespace troupe
