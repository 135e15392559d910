// Comparisons and logic, all made of three kernels: less, equal and where. An order is never the
// negation of another, because with NaN both are false.

#include "job/kinds/elementwise.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

using Formula = ValueId (*)(Builder&, ValueId, ValueId);
using Requirement = absl::Status (*)(const Builder&, ValueId);

ValueId And(Builder& builder, ValueId a, ValueId b) { return builder.Emit(ops::kWhere, {a, b, a}); }
ValueId Or(Builder& builder, ValueId a, ValueId b) { return builder.Emit(ops::kWhere, {a, a, b}); }
ValueId Not(Builder& builder, ValueId x) {
  const ValueId no = builder.Constant({DType::kBool}, 0);
  return builder.Emit(ops::kWhere, {x, no, builder.Constant({DType::kBool}, 1)});
}

ValueId Equal(Builder& builder, ValueId a, ValueId b) {
  if (builder.type(a).dtype == DType::kBool)
    return builder.Emit(ops::kWhere, {a, b, Not(builder, b)});
  return builder.Emit(ops::kEqual, {a, b});
}
ValueId NotEqual(Builder& builder, ValueId a, ValueId b) {
  return Not(builder, Equal(builder, a, b));
}
ValueId Less(Builder& builder, ValueId a, ValueId b) { return builder.Emit(ops::kLess, {a, b}); }
ValueId LessEqual(Builder& builder, ValueId a, ValueId b) {
  const ValueId less = Less(builder, a, b);
  return Or(builder, less, Equal(builder, a, b));
}
template <Formula formula>
ValueId Swapped(Builder& builder, ValueId first, ValueId second) {
  return formula(builder, second, first);
}

absl::Status AnyDType(const Builder& /*builder*/, ValueId /*input*/) { return absl::OkStatus(); }

JobOp Predicate(Requirement require, Formula formula) {
  return {

      .least_inputs = 2,
      .most_inputs = 2,
      .build = [=](Builder& builder, Inputs inputs, const proto::Op&) -> absl::StatusOr<ValueId> {
        TROUPE_RETURN_IF_ERROR(require(builder, inputs[0]));
        TROUPE_RETURN_IF_ERROR(RequireMatching(builder, inputs[0], inputs[1]));
        return formula(builder, inputs[0], inputs[1]);
      }};
}

Inferred InferComparison(const Op& op, const InputTypes& inputs) {
  Inferred types = InferBroadcast(op, inputs);
  if (types) types->front().dtype = DType::kBool;
  return types;
}

ShardingRule ComparisonSharding(const Graph& graph, const Node& node) {
  return {ElementwiseFactors(graph, node)};
}

Inferred InferWhere(const Op& /*op*/, const InputTypes& inputs) {
  const std::optional<Shape> shape = BroadcastShapes(inputs);
  if (!shape || inputs[0].dtype != DType::kBool) return std::nullopt;
  return OneIf(SameDType(inputs[1].dtype, inputs[2].dtype), {inputs[1].dtype, *shape});
}

absl::StatusOr<ValueId> BuildNot(Builder& builder, Inputs inputs, const proto::Op& /*op*/) {
  TROUPE_RETURN_IF_ERROR(RequireBool(builder, inputs[0]));
  return Not(builder, inputs[0]);
}

absl::StatusOr<ValueId> BuildWhere(Builder& builder, Inputs inputs, const proto::Op& /*op*/) {
  TROUPE_RETURN_IF_ERROR(RequireBool(builder, inputs[0]));
  TROUPE_RETURN_IF_ERROR(RequireMatching(builder, inputs[1], inputs[2]));
  for (const ValueId choice : inputs.subspan(1)) {
    TROUPE_RETURN_IF_ERROR(Broadcast(builder.shape(inputs[0]), builder.shape(choice)).status());
  }
  return builder.Emit(ops::kWhere, {inputs[0], inputs[1], inputs[2]});
}

ShardingRule WhereSharding(const Graph& graph, const Node& node) {
  return ForAnyDType({ElementwiseFactors(graph, node), {{1, 2}}}, graph, node);
}

void WhereGradient(Backward& back) {
  const ValueId dy = back.output_gradient();
  const ValueId zero = back.Constant({}, 0);
  for (const int input : {1, 2}) {
    if (!back.Wants(input)) continue;
    const ValueId term = input == 1 ? back.Emit(ops::kWhere, {back.input(0), dy, zero})
                                    : back.Emit(ops::kWhere, {back.input(0), zero, dy});
    back.Give(input, back.SumTo(term, back.shape(back.input(input))));
  }
}

}  // namespace

void DefineLogicOps(OpTable& table) {
  table.Define(proto::Op::kLess, Predicate(RequireNumber, Less));
  table.Define(proto::Op::kEqual, Predicate(AnyDType, Equal));
  table.Define(proto::Op::kNotEqual, Predicate(AnyDType, NotEqual));
  table.Define(proto::Op::kLessEqual, Predicate(RequireNumber, LessEqual));
  table.Define(proto::Op::kGreater, Predicate(RequireNumber, Swapped<Less>));
  table.Define(proto::Op::kGreaterEqual, Predicate(RequireNumber, Swapped<LessEqual>));
  table.Define(proto::Op::kLogicalAnd, Predicate(RequireBool, And));
  table.Define(proto::Op::kLogicalOr, Predicate(RequireBool, Or));
  table.Define(proto::Op::kLogicalNot, {.build = BuildNot});
  table.Define(proto::Op::kWhere, {3, 3, BuildWhere});

  for (const auto kind : {ops::kLess, ops::kEqual}) {
    table.Define(kind, {.inputs = 2, .infer = InferComparison, .sharding = ComparisonSharding});
  }
  table.Define(
      ops::kWhere,
      {.inputs = 3, .infer = InferWhere, .sharding = WhereSharding, .gradient = WhereGradient});
}

}  // namespace troupe
