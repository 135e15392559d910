// Ops that give one of their inputs, and steer the compiler.

#include "job/kinds/movement.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

constexpr int kMostGradients = 512;

absl::Status RequireSameType(const Builder& builder, ValueId a, ValueId b) {
  if (builder.type(a) == builder.type(b)) return absl::OkStatus();
  return Refusal(Describe(builder, a), " and ", Describe(builder, b),
                 " must have one dtype and shape");
}

absl::StatusOr<ValueId> BuildIfTraining(Builder& builder, Inputs inputs, const proto::Op& /*op*/) {
  TROUPE_RETURN_IF_ERROR(RequireSameType(builder, inputs[0], inputs[1]));
  return builder.Emit(ops::kIdentity, {inputs[builder.context().training ? 0 : 1]});
}

absl::StatusOr<ValueId> BuildCustomGradient(Builder& builder, Inputs inputs,
                                            const proto::Op& /*op*/) {
  if (inputs.size() % 2 != 0) return Refusal("takes y, dy and then a dx for each x");
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_RETURN_IF_ERROR(RequireSameType(builder, inputs[0], inputs[1]));
  if (inputs[0] == inputs[1]) return Refusal("dy must be another tensor than y");
  const size_t count = inputs.size() / 2 - 1;
  for (size_t x = 2; x < 2 + count; ++x)
    TROUPE_RETURN_IF_ERROR(RequireSameType(builder, inputs[x], inputs[x + count]));
  if (!builder.context().training) return builder.Emit(ops::kIdentity, {inputs[0]});
  return builder.Emit(ops::kCustomGradient, {inputs.begin(), inputs.end()});
}

}  // namespace

void DefineControlOps(OpTable& table) {
  table.Define(proto::Op::kIfTraining,
               {.least_inputs = 2, .most_inputs = 2, .build = BuildIfTraining, .is_view = true});
  table.Define(proto::Op::kCustomGradient, {.least_inputs = 4,
                                            .most_inputs = 2 + 2 * kMostGradients,
                                            .build = BuildCustomGradient,
                                            .is_view = true});
  // Autograd handles it itself, and no later pass sees it.
  table.Define(ops::kCustomGradient,
               {.inputs = 4, .variadic = true, .infer = [](const Op&, const InputTypes& inputs) {
                  return One(inputs[0]);
                }});
}

}  // namespace troupe
