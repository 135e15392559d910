// Sums, means and maxima along axes. In the graph they keep the reduced axes, with size 1.
// Running sums keep the whole shape.

#include <algorithm>
#include <numeric>
#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

absl::StatusOr<Shape> ReducedAxes(const Attributes& attributes, const Shape& shape) {
  Shape axes = attributes.Integers("axes");
  if (axes.empty()) {
    axes.resize(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
  }
  for (int64_t& axis : axes) {
    TROUPE_ASSIGN_OR_RETURN(axis, ResolveAxis(axis, shape));
  }
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) {
    return Refusal("axes ", ToString(attributes.Integers("axes")), " name an axis of ",
                   ToString(shape), " twice");
  }
  return axes;
}

auto Build(std::string_view name) {
  return [name](Builder& builder, std::span<const ValueId> inputs,
                const Attributes& attributes) -> absl::StatusOr<ValueId> {
    TROUPE_RETURN_IF_ERROR(name == "mean" ? RequireFloat(builder, inputs)
                                          : RequireNumber(builder, inputs[0]));
    const Shape& shape = builder.shape(inputs[0]);
    TROUPE_ASSIGN_OR_RETURN(const Shape axes, ReducedAxes(attributes, shape));
    int64_t count = 1;
    Shape kept;
    for (int64_t axis = 0; axis < shape.size(); ++axis) {
      if (std::ranges::binary_search(axes, axis)) {
        count *= shape[axis];
      } else {
        kept.push_back(shape[axis]);
      }
    }
    if (name == "max" && count == 0) return Refusal(Describe(builder, inputs[0]), " is empty");
    ValueId result = builder.Reduce(name == "max" ? "max" : "sum", inputs[0], axes);
    // The divisor is the logical count, so uneven shards and micro-batches cannot skew it.
    if (name == "mean") result = builder.Scale(result, 1 / static_cast<double>(count));
    return attributes.Flag("keep_dims") ? result : builder.Reshape(result, std::move(kept));
  };
}

ShardingRule SumSharding(const Graph& graph, const Node& node) {
  const std::string input = AxisLabels(graph.shape(node.inputs[0]).size());
  std::string output = input;
  for (const int64_t axis : node.attributes.Integers("axes")) output[axis] = '_';
  return {FactorsOf({input, output}), {{0}}};
}

// The maximum of the shards' maxima is the maximum, and so for log-sum-exp.
ShardingRule TwiceSharding(const Graph& graph, const Node& node) {
  const std::string labels = AxisLabels(graph.shape(node.inputs[0]).size());
  ShardingRule rule{FactorsOf({labels, labels})};
  for (const int64_t axis : node.attributes.Integers("axes"))
    rule.factors[axis].reduces_twice = true;
  return rule;
}

void SumGradient(Backward& back) {
  back.Give(0, back.Emit("expand", {back.output_gradient()}, {back.type(back.input(0))}));
}

// Equal maxima share the gradient evenly.
void MaxGradient(Backward& back) {
  const ValueId is_largest =
      back.Cast(back.Binary("equal", back.input(0), back.output()), back.type(back.input(0)).dtype);
  const ValueId count = back.Reduce("sum", is_largest, back.attributes().Integers("axes"));
  back.Give(0, back.Binary("mul", is_largest, back.Binary("div", back.output_gradient(), count)));
}

absl::StatusOr<ValueId> BuildCumsum(Builder& builder, std::span<const ValueId> inputs,
                                    const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(RequireNumber(builder, inputs[0]));
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(attributes, builder.shape(inputs[0])));
  return builder.Map("cumsum", {inputs[0]}, {{"axis", axis}});
}

ShardingRule CumsumSharding(const Graph& graph, const Node& node) {
  return {FactorsBeside(node.attributes.Integer("axis"), graph, node), {{0}}};
}

void CumsumGradient(Backward& back) {
  back.Give(0, back.Map("cumsum", {back.output_gradient()},
                        Attributes(back.attributes()).Set("reverse", int64_t{1})));
}

}  // namespace

std::vector<OpDefinition> ReductionOps() {
  return {
      {.name = "sum",
       .build = Build("sum"),
       .sharding = SumSharding,
       .gradient = SumGradient,
       .widths = "e>w"},
      {.name = "mean", .build = Build("mean")},
      {.name = "max", .build = Build("max"), .sharding = TwiceSharding, .gradient = MaxGradient},
      {.name = "cumsum",
       .build = BuildCumsum,
       .sharding = CumsumSharding,
       .gradient = CumsumGradient},
      {.name = "log_sum_exp", .sharding = TwiceSharding, .widths = "e>w"},
  };
}

}  // namespace troupe
