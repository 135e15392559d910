// Sums, means and maxima along axes. In the graph they keep the reduced axes, with size 1.
// Running sums keep the whole shape.

#include <algorithm>
#include <numeric>
#include <utility>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/reductions.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

absl::StatusOr<Shape> ReducedAxes(const proto::Reduce& written, const Shape& shape) {
  Shape axes = ShapeFrom(written.axes());
  if (axes.empty()) {
    axes.resize(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
  }
  for (int64_t& axis : axes) {
    TROUPE_ASSIGN_OR_RETURN(axis, ResolveAxis(axis, shape));
  }
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) {
    return Refusal("axes ", ToString(ShapeFrom(written.axes())), " name an axis of ",
                   ToString(shape), " twice");
  }
  return axes;
}

absl::StatusOr<ValueId> BuildReduction(Builder& builder, std::span<const ValueId> inputs,
                                       const proto::Op& op) {
  const proto::Reduce& written = op.has_sum() ? op.sum() : op.has_mean() ? op.mean() : op.max();
  TROUPE_RETURN_IF_ERROR(op.has_mean() ? RequireFloat(builder, inputs)
                                       : RequireNumber(builder, inputs[0]));
  const Shape& shape = builder.shape(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const Shape axes, ReducedAxes(written, shape));
  int64_t count = 1;
  Shape kept;
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    if (std::ranges::binary_search(axes, axis)) {
      count *= shape[axis];
    } else {
      kept.push_back(shape[axis]);
    }
  }
  if (op.has_max() && count == 0) return Refusal(Describe(builder, inputs[0]), " is empty");
  ValueId result = builder.Emit((op.has_max() ? ops::kMax : ops::kSum)({axes}), {inputs[0]});
  // The divisor is the logical count, so uneven shards and micro-batches cannot skew it.
  if (op.has_mean()) result = builder.Scale(result, 1 / static_cast<double>(count));
  return written.keep_dims() ? result : builder.Reshape(result, std::move(kept));
}

Inferred InferReduction(const Op& op, const InputTypes& inputs) {
  const auto& [axes, shards] = op.As<ops::Reduce>();
  TensorType type = inputs[0];
  for (size_t index = 0; index < axes.size(); ++index) {
    if (!HasAxis(type.shape, axes[index])) return std::nullopt;
    type.shape[axes[index]] = shards.empty() ? 1 : shards[index];
  }
  return One(std::move(type));
}

void CountShards(Op& op, const OperandShapes& operands) {
  auto& [axes, shards] = op.Edit<ops::Reduce>();
  shards.clear();
  for (const int64_t axis : axes) shards.push_back((*operands.shapes[1])[axis]);
  if (ElementCount(shards) == 1) shards.clear();
}

void MoveChannelsLast(Op& op) {
  Shape& axes = op.Edit<ops::Reduce>().axes;
  for (int64_t& axis : axes) axis = kChannelsLastAxis[axis];
  std::ranges::sort(axes);
}

ShardingRule SumSharding(const Graph& graph, const Node& node) {
  const std::string input = AxisLabels(graph.shape(node.inputs[0]).size());
  std::string output = input;
  for (const int64_t axis : node.op.As<ops::Reduce>().axes) output[axis] = '_';
  return {FactorsOf({input, output}), {{0}}};
}

// The maximum of the shards' maxima is the maximum, and so for log-sum-exp.
ShardingRule TwiceSharding(const Graph& graph, const Node& node) {
  const std::string labels = AxisLabels(graph.shape(node.inputs[0]).size());
  ShardingRule rule{FactorsOf({labels, labels})};
  for (const int64_t axis : node.op.As<ops::Reduce>().axes) rule.factors[axis].reduces_twice = true;
  return rule;
}

void SumGradient(Backward& back) {
  back.Give(0, back.Emit(ops::kExpand({back.shape(back.input(0))}), {back.output_gradient()}));
}

// Equal maxima share the gradient evenly.
void MaxGradient(Backward& back) {
  const ValueId is_largest = back.Cast(back.Emit(ops::kEqual, {back.input(0), back.output()}),
                                       back.type(back.input(0)).dtype);
  const ValueId count = back.Emit(ops::kSum({back.attributes<ops::Reduce>().axes}), {is_largest});
  back.Give(
      0, back.Emit(ops::kMul, {is_largest, back.Emit(ops::kDiv, {back.output_gradient(), count})}));
}

absl::StatusOr<ValueId> BuildCumsum(Builder& builder, std::span<const ValueId> inputs,
                                    const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireNumber(builder, inputs[0]));
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(op.cumsum(), builder.shape(inputs[0])));
  return builder.Emit(ops::kCumsum({axis}), {inputs[0]});
}

ShardingRule CumsumSharding(const Graph& graph, const Node& node) {
  return {FactorsBeside(node.op.As<ops::Cumsum>().axis, graph, node), {{0}}};
}

void CumsumGradient(Backward& back) {
  back.Give(0,
            back.Emit(ops::kCumsum({.axis = back.attributes<ops::Cumsum>().axis, .reverse = true}),
                      {back.output_gradient()}));
}

}  // namespace

void DefineReductionOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kSum, {.build = BuildReduction});
  table.Define(proto::Op::kMean, {.build = BuildReduction});
  table.Define(proto::Op::kMax, {.build = BuildReduction});
  table.Define(ops::kSum, {.infer = InferReduction,
                           .sharding = SumSharding,
                           .gradient = SumGradient,
                           .precisions = {{kEither}, {kF32}},
                           .to_channels_last = MoveChannelsLast});
  table.Define(ops::kMax, {.infer = InferReduction,
                           .resize = CountShards,
                           .sharding = TwiceSharding,
                           .gradient = MaxGradient});
  table.Define(ops::kLogSumExp, {.infer = InferReduction,
                                 .resize = CountShards,
                                 .sharding = TwiceSharding,
                                 .precisions = {{kEither}, {kF32}}});
  table.Define(proto::Op::kCumsum, {.build = BuildCumsum});
  table.Define(ops::kCumsum,
               {.infer =
                    [](const Op& op, const InputTypes& inputs) {
                      return OneIf(HasAxis(inputs.shape(0), op.As<ops::Cumsum>().axis), inputs[0]);
                    },
                .sharding = CumsumSharding,
                .gradient = CumsumGradient});
}

}  // namespace troupe
