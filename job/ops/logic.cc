// The comparisons and logic that are made of three scalar functions: less, equal and where. An
// order is never the negation of another, because with NaN both are false.

#include "job/kinds/elementwise.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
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

ValueId Equal(Builder& builder, ValueId a, ValueId b) { return builder.Emit(ops::kEqual, {a, b}); }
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

absl::StatusOr<ValueId> BuildNot(Builder& builder, Inputs inputs, const proto::Op& /*op*/) {
  TROUPE_RETURN_IF_ERROR(RequireBool(builder, inputs[0]));
  return Not(builder, inputs[0]);
}

}  // namespace

void DefineLogicOps(OpTable& table) {
  table.Define(proto::Op::kNotEqual, Predicate(AnyDType, NotEqual));
  table.Define(proto::Op::kLessEqual, Predicate(RequireNumber, LessEqual));
  table.Define(proto::Op::kGreater, Predicate(RequireNumber, Swapped<Less>));
  table.Define(proto::Op::kGreaterEqual, Predicate(RequireNumber, Swapped<LessEqual>));
  table.Define(proto::Op::kLogicalAnd, Predicate(RequireBool, And));
  table.Define(proto::Op::kLogicalOr, Predicate(RequireBool, Or));
  table.Define(proto::Op::kLogicalNot, {.build = BuildNot});
}

}  // namespace troupe
