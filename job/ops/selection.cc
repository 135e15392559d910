// Ops that pick one position along an axis. In the graph they keep that axis, with size 1.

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
  return op.Is(ops::kSample) ? std::ssize(x) - 1 : op.As<ops::Axis>().axis;
}

Inferred Infer(const Op& op, const InputTypes& inputs) {
  const int64_t axis = AxisOf(op, inputs.shape(0));
  if (!HasAxis(inputs.shape(0), axis)) return std::nullopt;
  return One(WithSize({DType::kI64, inputs.shape(0)}, axis, 1));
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

ShardingRule Sharding(const Graph& graph, const Node& node) {
  return {FactorsBeside(AxisOf(node.op, graph.shape(node.inputs[0])), graph, node)};
}

}  // namespace

void DefineSelectionOps(OpTable& table) {
  table.Define(proto::Op::kArgmax, {.build = BuildArgmax});
  table.Define(ops::kArgmax, {.infer = Infer, .sharding = Sharding});
  table.Define(proto::Op::kSample, {.build = BuildSample});
  table.Define(ops::kSample, {.infer = Infer,
                              .sharding = Sharding,
                              .random = Field<&ops::Sample::random>,
                              .reads_step = Always});
}

}  // namespace troupe
