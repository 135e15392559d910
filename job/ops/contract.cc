// The primitives that einsum needs beyond sums and transposes. `contract` is a matrix product over
// groups of axes. Since no axes are merged for it, any label of an equation can stay split.

#include <algorithm>

#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/ops/builder.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

// How many axes each group has.
struct Groups {
  int64_t batch = 0;
  int64_t depth = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  Groups(const ops::Contract& contract, const Shape& a, const Shape& b)
      : batch(contract.batch_axes),
        depth(contract.depth_axes),
        rows(std::ssize(a) - batch - depth),
        columns(std::ssize(b) - batch - depth) {}
};

ShardingRule ContractSharding(const Graph& graph, const Node& node) {
  const Groups groups(node.op.As<ops::Contract>(), graph.shape(node.inputs[0]),
                      graph.shape(node.inputs[1]));
  const std::string all = AxisLabels(groups.batch + groups.rows + groups.columns + groups.depth);
  const std::string batch = all.substr(0, groups.batch);
  const std::string rows = all.substr(groups.batch, groups.rows);
  const std::string columns = all.substr(groups.batch + groups.rows, groups.columns);
  const std::string depth = all.substr(all.size() - groups.depth);
  return {
      FactorsOf(
          {batch + (node.op.As<ops::Contract>().transpose_a ? depth + rows : rows + depth),
           batch + (node.op.As<ops::Contract>().transpose_b ? columns + depth : depth + columns),
           batch + rows + columns}),
      {{0}, {1}}};
}

// Both gradients read the operands as the forward pass arranged them, so nothing else is kept.
void ContractGradient(Backward& back) {
  const bool transpose_a = back.attributes<ops::Contract>().transpose_a;
  const bool transpose_b = back.attributes<ops::Contract>().transpose_b;
  const ValueId a = back.input(0);
  const ValueId b = back.input(1);
  const ValueId dy = back.output_gradient();
  const Groups groups(back.attributes<ops::Contract>(), back.shape(a), back.shape(b));
  const auto give = [&](int input, ValueId left, bool transpose_left, ValueId right,
                        bool transpose_right) {
    if (!back.Wants(input)) return;
    back.Give(input,
              back.Emit(ops::kContract({groups.batch, input == 0 ? groups.columns : groups.rows,
                                        transpose_left, transpose_right}),
                        {left, right}));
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

double ContractFlops(const Op& op, std::span<const Shape> shapes) {
  const auto& contract = op.As<ops::Contract>();
  const Groups groups(contract, shapes[0], shapes[1]);
  const int64_t first = groups.batch + (contract.transpose_a ? 0 : groups.rows);
  return 2.0 * static_cast<double>(ElementCount(shapes[2])) *
         static_cast<double>(ElementCount(std::span(shapes[0]).subspan(first, groups.depth)));
}

// Operand `full` has the repeated axes. A factor has one axis of each operand, so those stay whole.
auto DiagonalSharding(int full) {
  return [=](const Graph&, const Node& node) {
    const Shape axes = node.op.As<ops::Diagonal>().axes;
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
  back.Give(0, back.Emit(ops::kDiagonalBackward(back.attributes<ops::Diagonal>()),
                         {back.output_gradient()}));
}

Inferred InferContract(const Op& op, const InputTypes& inputs) {
  const auto& contract = op.As<ops::Contract>();
  const std::span<const int64_t> a = inputs.shape(0);
  const std::span<const int64_t> b = inputs.shape(1);
  const auto [batch, depth, rows, columns] = Groups(contract, inputs.shape(0), inputs.shape(1));
  if (!AllFloat(inputs) || std::min({batch, depth, rows, columns}) < 0 ||
      !std::ranges::equal(a.first(batch), b.first(batch)) ||
      !std::ranges::equal(a.subspan(contract.transpose_a ? batch : batch + rows, depth),
                          b.subspan(contract.transpose_b ? batch + columns : batch, depth))) {
    return std::nullopt;
  }
  Shape shape;
  for (const auto group :
       {a.first(batch), a.subspan(contract.transpose_a ? batch + depth : batch, rows),
        b.subspan(contract.transpose_b ? batch : batch + depth, columns)}) {
    shape.insert(shape.end(), group.begin(), group.end());
  }
  return One({inputs[0].dtype, std::move(shape)});
}

Inferred InferDiagonal(const Op& op, const InputTypes& inputs) {
  const Shape& axes = op.As<ops::Diagonal>().axes;
  const Shape& x = inputs.shape(0);
  if (axes.size() != x.size()) return std::nullopt;
  Shape shape;
  for (size_t axis = 0; axis < x.size(); ++axis) {
    // The axes of y are numbered as x first reaches them.
    if (axes[axis] == std::ssize(shape)) shape.push_back(x[axis]);
    if (!HasAxis(shape, axes[axis]) || shape[axes[axis]] != x[axis]) return std::nullopt;
  }
  return One({inputs[0].dtype, std::move(shape)});
}

Inferred InferDiagonalBackward(const Op& op, const InputTypes& inputs) {
  Shape shape;
  for (const int64_t axis : op.As<ops::Diagonal>().axes) {
    if (!HasAxis(inputs.shape(0), axis)) return std::nullopt;
    shape.push_back(inputs.shape(0)[axis]);
  }
  return One({inputs[0].dtype, std::move(shape)});
}

}  // namespace

void DefineContractOps(OpTable& table) {
  using enum Precision;
  table.Define(ops::kContract, {.inputs = 2,
                                .infer = InferContract,
                                .sharding = ContractSharding,
                                .gradient = ContractGradient,
                                .flops = ContractFlops,
                                .precisions = {{kBF16}, {kEither}},
                                .math_mode = Field<&ops::Contract::mode>});
  table.Define(
      ops::kDiagonal,
      {.infer = InferDiagonal, .sharding = DiagonalSharding(0), .gradient = DiagonalGradient});
  table.Define(ops::kDiagonalBackward,
               {.infer = InferDiagonalBackward, .sharding = DiagonalSharding(1)});
}

}  // namespace troupe
