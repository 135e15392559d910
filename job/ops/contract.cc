// The primitives that einsum needs beyond sums and transposes. `contract` is a matrix product over
// groups of axes. Since no axes are merged for it, any label of an equation can stay split.

#include <algorithm>

#include "job/ops/builder.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

// How many axes each group has.
struct Groups {
  int64_t batch = 0;
  int64_t depth = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  Groups(const Attributes& attributes, const Shape& a, const Shape& b)
      : batch(attributes.Integer("batch_axes")),
        depth(attributes.Integer("depth_axes")),
        rows(std::ssize(a) - batch - depth),
        columns(std::ssize(b) - batch - depth) {}
};

ShardingRule ContractSharding(const Graph& graph, const Node& node) {
  const Groups groups(node.attributes, graph.shape(node.inputs[0]), graph.shape(node.inputs[1]));
  const std::string all = AxisLabels(groups.batch + groups.rows + groups.columns + groups.depth);
  const std::string batch = all.substr(0, groups.batch);
  const std::string rows = all.substr(groups.batch, groups.rows);
  const std::string columns = all.substr(groups.batch + groups.rows, groups.columns);
  const std::string depth = all.substr(all.size() - groups.depth);
  return {
      FactorsOf({batch + (node.attributes.Flag("transpose_a") ? depth + rows : rows + depth),
                 batch + (node.attributes.Flag("transpose_b") ? columns + depth : depth + columns),
                 batch + rows + columns}),
      {{0}, {1}}};
}

// Both gradients read the operands as the forward pass arranged them, so nothing else is kept.
void ContractGradient(Backward& back) {
  const bool transpose_a = back.attributes().Flag("transpose_a");
  const bool transpose_b = back.attributes().Flag("transpose_b");
  const ValueId a = back.input(0);
  const ValueId b = back.input(1);
  const ValueId dy = back.output_gradient();
  const Groups groups(back.attributes(), back.shape(a), back.shape(b));
  const auto give = [&](int input, ValueId left, bool transpose_left, ValueId right,
                        bool transpose_right) {
    if (!back.Wants(input)) return;
    back.Give(input, back.Emit("contract", {left, right}, {back.type(back.input(input))},
                               {{"batch_axes", groups.batch},
                                {"depth_axes", input == 0 ? groups.columns : groups.rows},
                                {"transpose_a", int64_t{transpose_left}},
                                {"transpose_b", int64_t{transpose_right}}}));
  };
  if (transpose_b) {
    give(1, dy, true, a, transpose_a);
  } else {
    give(1, a, !transpose_a, dy, false);
  }
  if (transpose_a) {
    give(0, b, transpose_b, dy, true);
  } else {
    give(0, dy, false, b, !transpose_b);
  }
}

double ContractFlops(const Attributes& attributes, std::span<const Shape> shapes) {
  const Groups groups(attributes, shapes[0], shapes[1]);
  const int64_t first = groups.batch + (attributes.Flag("transpose_a") ? 0 : groups.rows);
  return 2.0 * static_cast<double>(ElementCount(shapes[2])) *
         static_cast<double>(ElementCount(std::span(shapes[0]).subspan(first, groups.depth)));
}

// Operand `full` has the repeated axes. A factor has one axis of each operand, so those stay whole.
auto DiagonalSharding(int full) {
  return [=](const Graph&, const Node& node) {
    const Shape axes = node.attributes.Integers("axes");
    ShardingRule rule{.linear_in = {{0}}};
    for (int axis = 0; axis < axes.size(); ++axis) {
      if (std::ranges::count(axes, axes[axis]) > 1) continue;
      rule.factors.push_back({std::vector<int>(2, static_cast<int>(axes[axis]))});
      rule.factors.back().axes[full] = axis;
    }
    return rule;
  };
}

void DiagonalGradient(Backward& back) {
  back.Give(0, back.Emit("diagonal_backward", {back.output_gradient()}, {back.type(back.input(0))},
                         back.attributes()));
}

}  // namespace

std::vector<OpDefinition> ContractOps() {
  return {
      {.name = "contract",
       .sharding = ContractSharding,
       .gradient = ContractGradient,
       .flops = ContractFlops,
       .widths = "n>e"},
      {.name = "diagonal", .sharding = DiagonalSharding(0), .gradient = DiagonalGradient},
      {.name = "diagonal_backward", .sharding = DiagonalSharding(1)},
  };
}

}  // namespace troupe
