// Comparisons and logic, all made of three kernels: less, equal and where. An order is never the
// negation of another, because with NaN both are false.

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

using Formula = ValueId (*)(Builder&, ValueId, ValueId);
using Requirement = absl::Status (*)(const Builder&, ValueId);

ValueId And(Builder& builder, ValueId a, ValueId b) { return builder.Where(a, b, a); }
ValueId Or(Builder& builder, ValueId a, ValueId b) { return builder.Where(a, a, b); }
ValueId Not(Builder& builder, ValueId x) {
  const ValueId no = builder.Constant({DType::kBool}, 0);
  return builder.Where(x, no, builder.Constant({DType::kBool}, 1));
}

ValueId Equal(Builder& builder, ValueId a, ValueId b) {
  if (builder.type(a).dtype == DType::kBool) return builder.Where(a, b, Not(builder, b));
  return builder.Binary("equal", a, b);
}
ValueId NotEqual(Builder& builder, ValueId a, ValueId b) {
  return Not(builder, Equal(builder, a, b));
}
ValueId Less(Builder& builder, ValueId a, ValueId b) { return builder.Binary("less", a, b); }
ValueId LessEqual(Builder& builder, ValueId a, ValueId b) {
  const ValueId less = Less(builder, a, b);
  return Or(builder, less, Equal(builder, a, b));
}
template <Formula formula>
ValueId Swapped(Builder& builder, ValueId first, ValueId second) {
  return formula(builder, second, first);
}

absl::Status AnyDType(const Builder& /*builder*/, ValueId /*input*/) { return absl::OkStatus(); }

OpDefinition Predicate(std::string_view name, Requirement require, Formula formula) {
  return {
      .name = name,
      .least_inputs = 2,
      .most_inputs = 2,
      .build = [=](Builder& builder, Inputs inputs, const Attributes&) -> absl::StatusOr<ValueId> {
        TROUPE_RETURN_IF_ERROR(require(builder, inputs[0]));
        TROUPE_RETURN_IF_ERROR(RequireMatching(builder, inputs[0], inputs[1]));
        return formula(builder, inputs[0], inputs[1]);
      }};
}

OpDefinition WithKernel(OpDefinition op) {
  op.sharding = [](const Graph& graph, const Node& node) {
    return ShardingRule{ElementwiseFactors(graph, node)};
  };
  return op;
}

absl::StatusOr<ValueId> BuildNot(Builder& builder, Inputs inputs,
                                 const Attributes& /*attributes*/) {
  TROUPE_RETURN_IF_ERROR(RequireBool(builder, inputs[0]));
  return Not(builder, inputs[0]);
}

absl::StatusOr<ValueId> BuildWhere(Builder& builder, Inputs inputs,
                                   const Attributes& /*attributes*/) {
  TROUPE_RETURN_IF_ERROR(RequireBool(builder, inputs[0]));
  TROUPE_RETURN_IF_ERROR(RequireMatching(builder, inputs[1], inputs[2]));
  for (const ValueId choice : inputs.subspan(1)) {
    TROUPE_RETURN_IF_ERROR(Broadcast(builder.shape(inputs[0]), builder.shape(choice)).status());
  }
  return builder.Where(inputs[0], inputs[1], inputs[2]);
}

ShardingRule WhereSharding(const Graph& graph, const Node& node) {
  return ForAnyDType({ElementwiseFactors(graph, node), {{1, 2}}}, graph, node);
}

void WhereGradient(Backward& back) {
  const ValueId dy = back.output_gradient();
  const ValueId zero = back.Constant({}, 0);
  for (const int input : {1, 2}) {
    if (!back.Wants(input)) continue;
    const ValueId term =
        input == 1 ? back.Where(back.input(0), dy, zero) : back.Where(back.input(0), zero, dy);
    back.Give(input, back.SumTo(term, back.shape(back.input(input))));
  }
}

}  // namespace

std::vector<OpDefinition> LogicOps() {
  return {
      WithKernel(Predicate("less", RequireNumber, Less)),
      WithKernel(Predicate("equal", AnyDType, Equal)),
      Predicate("not_equal", AnyDType, NotEqual),
      Predicate("less_equal", RequireNumber, LessEqual),
      Predicate("greater", RequireNumber, Swapped<Less>),
      Predicate("greater_equal", RequireNumber, Swapped<LessEqual>),
      Predicate("logical_and", RequireBool, And),
      Predicate("logical_or", RequireBool, Or),
      {.name = "logical_not", .build = BuildNot},
      {.name = "where",
       .least_inputs = 3,
       .most_inputs = 3,
       .build = BuildWhere,
       .sharding = WhereSharding,
       .gradient = WhereGradient},
  };
}

}  // namespace troupe
