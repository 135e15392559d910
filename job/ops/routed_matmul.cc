// The products of a mixture of experts. Every row goes to the expert that it names, so nothing is
// dropped and no size depends on the routes. A shard of the experts gives zeros for the rows of
// the others, so split experts yield a partial sum, as a split embedding does.

#include <utility>

#include "job/kinds/cpu_workspace.h"
#include "job/kinds/experts.h"
#include "job/kinds/products.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

bool HasRowsOf(const Shape& tensor, const Shape& ids) {
  return !tensor.empty() && WithoutLastAxis(tensor) == ids;
}

absl::StatusOr<ValueId> BuildRouted(Builder& builder, std::span<const ValueId> inputs,
                                    const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs.first(2)));
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs[2]));
  const bool transpose_b = op.routed_matmul().transpose_b();
  const Shape& x = builder.shape(inputs[0]);
  const Shape& weights = builder.shape(inputs[1]);
  if (!HasRowsOf(x, builder.shape(inputs[2]))) {
    return Refusal(Describe(builder, inputs[2]), " must have an id for each row of ",
                   Describe(builder, inputs[0]));
  }
  if (weights.size() != 3 || weights[0] == 0 || weights[transpose_b ? 2 : 1] != x.back()) {
    return Refusal("cannot multiply ", ToString(x), " by ", ToString(weights), ", which must be ",
                   transpose_b ? "[experts, columns, depth]" : "[experts, depth, columns]");
  }
  return builder.Emit(ops::kRoutedMatmul({weights[0], transpose_b}),
                      {inputs.begin(), inputs.end()});
}

bool AreRouted(const InputTypes& inputs) {
  return IsFloat(inputs[0].dtype) && IsFloat(inputs[1].dtype) && IsInteger(inputs[2].dtype) &&
         HasRowsOf(inputs.shape(0), inputs.shape(2));
}

Inferred InferRouted(const Op& op, const InputTypes& inputs) {
  const auto [experts, transpose_b] = op.As<ops::RoutedMatmul>();
  const Shape& weights = inputs.shape(1);
  if (!AreRouted(inputs) || weights.size() != 3 || weights[0] != experts) return std::nullopt;
  TensorType y = inputs[0];
  const int64_t depth = std::exchange(y.shape.back(), weights[transpose_b ? 1 : 2]);
  return OneIf(depth == weights[transpose_b ? 2 : 1], std::move(y));
}

Inferred InferRoutedBackward(const Op& op, const InputTypes& inputs) {
  if (!AreRouted(inputs) || !HasRowsOf(inputs.shape(1), inputs.shape(2))) return std::nullopt;
  return One(
      {DType::kF32,
       {op.As<ops::RoutedMatmul>().experts, inputs.shape(0).back(), inputs.shape(1).back()}});
}

ShardingRule RoutedSharding(const Graph& graph, const Node& node) {
  const std::string rows = AxisLabels(graph.shape(node.inputs[2]).size());
  const char* weights = node.op.As<ops::RoutedMatmul>().transpose_b ? "enk" : "ekn";
  return {FactorsOf({rows + "k", weights, rows, rows + "n"}), {{0}, {1}}};
}

ShardingRule RoutedBackwardSharding(const Graph& graph, const Node& node) {
  const std::string rows = AxisLabels(graph.shape(node.inputs[2]).size());
  return {FactorsOf({rows + "k", rows + "n", rows, "ekn"}), {{0}, {1}}};
}

void RoutedGradient(Backward& back) {
  ops::RoutedMatmul routed = back.attributes<ops::RoutedMatmul>();
  const ValueId x = back.input(0);
  const ValueId dy = back.output_gradient();
  const ValueId ids = back.input(2);
  // The weights go first: their reduction can then overlap the other product.
  if (back.Wants(1)) {
    back.Give(1, back.Emit(ops::kRoutedMatmulBackwardWeight({routed.experts}),
                           {routed.transpose_b ? dy : x, routed.transpose_b ? x : dy, ids}));
  }
  routed.transpose_b = !routed.transpose_b;
  if (back.Wants(0)) back.Give(0, back.Emit(ops::kRoutedMatmul(routed), {dy, back.input(1), ids}));
}

// With even routes, a shard of the experts has their share of the rows.
auto RoutedFlops(int weights) {
  return [=](const Op& op, std::span<const Shape> shapes) {
    return 2.0 * static_cast<double>(ElementCount(shapes[2])) *
           static_cast<double>(ElementCount(shapes[weights])) /
           static_cast<double>(op.As<ops::RoutedMatmul>().experts);
  };
}

auto ResizeRoutedAs(int weights) {
  return [=](Op& op, const OperandShapes& operands) {
    op.Edit<ops::RoutedMatmul>().experts = (*operands.shapes[weights])[0];
  };
}

std::string AcceptedIds(const Graph& /*graph*/, const Node& node) {
  return absl::StrCat("ids from 0 to ", node.op.As<ops::RoutedMatmul>().experts - 1);
}

// An expert's weights are read once for each batch of its rows that fits.
auto RoutedWorkspace(int weights) {
  return [=](const Op&, std::span<const TensorType> operands, DeviceKind device) -> int64_t {
    constexpr int64_t kMostRows = 1024;
    if (device != DeviceKind::kCpu) return 0;
    const Shape& shape = operands[weights].shape;
    return std::min(ElementCount(operands[2].shape), kMostRows) *
           RoutedRowBytes(shape[1], shape[2]);
  };
}

}  // namespace

void DefineRoutedMatmulOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kRoutedMatmul, {3, 3, BuildRouted});
  table.Define(ops::kRoutedMatmul, {.inputs = 3,
                                    .infer = InferRouted,
                                    .resize = ResizeRoutedAs(1),
                                    .sharding = RoutedSharding,
                                    .gradient = RoutedGradient,
                                    .flops = RoutedFlops(1),
                                    .workspace = RoutedWorkspace(1),
                                    .accepts = AcceptedIds,
                                    .precisions = {{kBF16OnGpu}, {kEitherOnGpu}}});
  table.Define(ops::kRoutedMatmulBackwardWeight, {.inputs = 3,
                                                  .infer = InferRoutedBackward,
                                                  .resize = ResizeRoutedAs(3),
                                                  .sharding = RoutedBackwardSharding,
                                                  .flops = RoutedFlops(3),
                                                  .workspace = RoutedWorkspace(3),
                                                  .precisions = {{kBF16OnGpu}, {kF32}}});
  table.Define(ops::kOwnRows, {.infer = InferSame,
                               .storage = OpDefinition::Storage::kView,
                               .precisions = {{kSame}, {kSame}}});
}

}  // namespace troupe
