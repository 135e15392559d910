// Ops that pick one position along an axis. In the graph they keep that axis, with size 1.

#include <cmath>
#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

absl::StatusOr<ValueId> Pick(Builder& builder, std::string_view kind, ValueId x,
                             Attributes attributes, bool keep_axis) {
  const int64_t axis = attributes.Integer("axis");
  Shape shape = builder.shape(x);
  if (shape[axis] == 0) return Refusal("axis ", axis, " of ", Describe(builder, x), " is empty");
  shape[axis] = 1;
  const ValueId picked = builder.Emit(kind, {x}, {{DType::kI64, shape}}, std::move(attributes));
  if (keep_axis) return picked;
  shape.erase(shape.begin() + axis);
  return builder.Reshape(picked, std::move(shape));
}

absl::StatusOr<ValueId> BuildArgmax(Builder& builder, Inputs inputs, const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(RequireNumber(builder, inputs[0]));
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(attributes, builder.shape(inputs[0])));
  return Pick(builder, "argmax", inputs[0], {{"axis", axis}}, attributes.Flag("keep_dims"));
}

absl::StatusOr<ValueId> BuildSample(Builder& builder, Inputs inputs, const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_RETURN_IF_ERROR(RequireAxes(builder, inputs[0], 1));
  const double temperature = attributes.Real("temperature", 1);
  const int64_t top_k = attributes.Integer("top_k");
  if (!(temperature >= 0 && std::isfinite(temperature))) {
    return Refusal("temperature must be 0 or more, not ", temperature);
  }
  if (top_k < 0) return Refusal("top_k must be 0 or more, not ", top_k);
  const Shape& shape = builder.shape(inputs[0]);
  Attributes settings = {{"axis", std::ssize(shape) - 1}};
  if (temperature == 0) return Pick(builder, "argmax", inputs[0], std::move(settings), false);
  settings.Set("temperature", temperature)
      .Set("top_k", top_k < shape.back() ? top_k : 0)
      .Set("key", builder.RandomKey());
  return Pick(builder, "sample", inputs[0], std::move(settings), false);
}

ShardingRule Sharding(const Graph& graph, const Node& node) {
  return {FactorsBeside(node.attributes.Integer("axis"), graph, node)};
}

}  // namespace

std::vector<OpDefinition> SelectionOps() {
  return {
      {.name = "argmax", .build = BuildArgmax, .sharding = Sharding},
      {.name = "sample", .build = BuildSample, .sharding = Sharding},
  };
}

}  // namespace troupe
