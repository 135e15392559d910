// Rotary position embeddings. The gradient of a rotation is the opposite rotation, so x is not
// kept.

#include <cmath>
#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

absl::StatusOr<ValueId> Build(Builder& builder, Inputs inputs, Attributes attributes) {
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
  const double base = attributes.Real("base", 10000);
  if (!(base > 0 && std::isfinite(base))) return Refusal("base must be above 0, not ", base);
  attributes.Set("base", base);
  return builder.Map("rotary", {inputs[0], inputs[1]}, std::move(attributes));
}

ShardingRule Sharding(const Graph& graph, const Node& node) {
  const bool per_sample = graph.shape(node.inputs[1]).size() == 2;
  return {FactorsOf({"bht_", per_sample ? "bt" : "t", "bht_"}), {{0}}};
}

void Gradient(Backward& back) {
  back.Give(0, back.Map("rotary", {back.output_gradient(), back.input(1)},
                        Attributes(back.attributes()).Set("inverse", int64_t{1})));
}

}  // namespace

std::vector<OpDefinition> RotaryOps() {
  return {{.name = "rotary",
           .least_inputs = 2,
           .most_inputs = 2,
           .build = Build,
           .sharding = Sharding,
           .gradient = Gradient,
           .widths = "e>e"}};
}

}  // namespace troupe
