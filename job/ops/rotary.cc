// Rotary position embeddings. The gradient of a rotation is the opposite rotation, so x is not
// kept.

#include <cmath>
#include <utility>

#include "job/kinds/layers.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

absl::StatusOr<ValueId> BuildRotary(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs.first(1)));
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs[1]));
  const Shape& x = builder.shape(inputs[0]);
  if (x.size() != 4 || x[3] % 2 != 0) {
    return Refusal(Describe(builder, inputs[0]),
                   " must be [batch, heads, time, width], with an even width");
  }
  const Shape shared = {x[2]};
  const Shape per_sample = {x[0], x[2]};
  if (builder.shape(inputs[1]) != shared && builder.shape(inputs[1]) != per_sample) {
    return Refusal("the positions ", Describe(builder, inputs[1]), " must have shape ",
                   ToString(shared), " or ", ToString(per_sample), ", for x of ", ToString(x));
  }
  const double base = op.rotary().has_base() ? op.rotary().base() : 10000;
  if (!(base > 0 && std::isfinite(base))) return Refusal("base must be above 0, not ", base);

  return builder.Emit(ops::kRotary({base, op.rotary().interleaved()}), {inputs[0], inputs[1]});
}

Inferred InferRotary(const Op& op, const InputTypes& inputs) {
  const Shape& x = inputs.shape(0);
  if (!IsFloat(inputs[0].dtype) || !IsInteger(inputs[1].dtype) || x.size() != 4)
    return std::nullopt;
  const int64_t time = x[op.As<ops::Rotary>().time_major ? 1 : 2];
  return OneIf(inputs.shape(1) == Shape{time} || inputs.shape(1) == Shape{x[0], time}, inputs[0]);
}

ShardingRule RotarySharding(const Graph& graph, const Node& node) {
  const bool per_sample = graph.shape(node.inputs[1]).size() == 2;
  return {FactorsOf({"bht_", per_sample ? "bt" : "t", "bht_"}), {{0}}};
}

void RotaryGradient(Backward& back) {
  ops::Rotary rotary = back.attributes<ops::Rotary>();
  rotary.inverse = true;
  back.Give(0, back.Emit(ops::kRotary(rotary), {back.output_gradient(), back.input(1)}));
}

}  // namespace

void DefineRotaryOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kRotary, {2, 2, BuildRotary});
  table.Define(ops::kRotary,
               {.inputs = 2,
                .infer = InferRotary,
                .sharding = RotarySharding,
                .gradient = RotaryGradient,
                .precisions = {{kEither}, {kEither}},
                .is_fused = [](const Op& op) { return op.As<ops::Rotary>().time_major; }});
}

}  // namespace troupe
