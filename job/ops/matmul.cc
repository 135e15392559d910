// Matrix products. Leading axes that the output lacks are summed, so that both gradients are
// products too, with no batch of weight gradients in between.

#include <utility>

#include "job/kinds/products.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

Shape Leading(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }
int64_t Rows(const Shape& shape, bool transposed) { return shape.end()[transposed ? -1 : -2]; }
int64_t Columns(const Shape& shape, bool transposed) { return Rows(shape, !transposed); }

// The gradient of a factor, whose type is `like`.
ValueId EmitMatmul(Builder& builder, ValueId a, bool transpose_a, ValueId b, bool transpose_b,
                   const TensorType& like) {
  return builder.Emit(ops::kMatmul({transpose_a, transpose_b, Leading(like.shape)}), {a, b});
}

absl::StatusOr<ValueId> BuildMatmul(Builder& builder, std::span<const ValueId> inputs,
                                    const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  for (const ValueId input : inputs) TROUPE_RETURN_IF_ERROR(RequireAxes(builder, input, 2));
  const Shape& a = builder.shape(inputs[0]);
  const Shape& b = builder.shape(inputs[1]);
  const bool transpose_a = op.matmul().transpose_a();
  const bool transpose_b = op.matmul().transpose_b();
  const auto refuse = [&](std::string_view advice) {
    return Refusal("cannot multiply ", ToString(a), transpose_a ? " transposed" : "", " by ",
                   ToString(b), transpose_b ? " transposed" : "", advice);
  };
  if (Columns(a, transpose_a) != Rows(b, transpose_b)) {
    if (Columns(a, transpose_a) != Columns(b, transpose_b)) return refuse("");
    return refuse(transpose_b ? "; is transpose_b needed?" : "; did you mean transpose_b?");
  }
  if (!BroadcastShapes(Leading(a), Leading(b)))
    return refuse(": their leading axes do not broadcast");
  return builder.Emit(ops::kMatmul({transpose_a, transpose_b}), {inputs[0], inputs[1]});
}

Inferred InferMatmul(const Op& op, const InputTypes& inputs) {
  const auto& matmul = op.As<ops::Matmul>();
  const Shape& a = inputs.shape(0);
  const Shape& b = inputs.shape(1);
  if (!AllFloat(inputs) || a.size() < 2 || b.size() < 2 ||
      Columns(a, matmul.transpose_a) != Rows(b, matmul.transpose_b))
    return std::nullopt;
  std::optional<Shape> shape = BroadcastShapes(Leading(a), Leading(b));
  if (!shape) return std::nullopt;
  if (matmul.leading_axes) {
    if (BroadcastShapes(*shape, *matmul.leading_axes) != shape) return std::nullopt;
    shape = matmul.leading_axes;
  }
  shape->insert(shape->end(), {Rows(a, matmul.transpose_a), Columns(b, matmul.transpose_b)});
  if (matmul.bias && inputs.shape(matmul.bias.index) != Shape{shape->back()}) return std::nullopt;
  if (matmul.addend && inputs.shape(matmul.addend.index) != shape) return std::nullopt;
  if (matmul.has_epilogue() && (matmul.addend || matmul.accumulates)) return std::nullopt;
  return OutputTypes(matmul.preactivation ? 2 : 1, {inputs[0].dtype, *std::move(shape)});
}

void ResizeLeadingAxes(Op& op, const OperandShapes& operands) {
  if (!op.As<ops::Matmul>().leading_axes) return;
  op.Edit<ops::Matmul>().leading_axes = Leading(*operands.shapes.back());
}

bool IsFused(const Op& op) {
  const auto& matmul = op.As<ops::Matmul>();
  return matmul.has_epilogue() || matmul.addend;
}

ShardingRule MatmulSharding(const Graph& graph, const Node& node) {
  const Shape a = Leading(graph.shape(node.inputs[0]));
  const Shape b = Leading(graph.shape(node.inputs[1]));
  const Shape batch = *Broadcast(a, b);
  return {
      FactorsOf({BroadcastLabels(a, batch) + (node.op.As<ops::Matmul>().transpose_a ? "ki" : "ik"),
                 BroadcastLabels(b, batch) + (node.op.As<ops::Matmul>().transpose_b ? "jk" : "kj"),
                 BroadcastLabels(Leading(graph.shape(node.outputs[0])), batch) + "ij"}),
      {{0}, {1}}};
}

void MatmulGradient(Backward& back) {
  const bool transpose_a = back.attributes<ops::Matmul>().transpose_a;
  const bool transpose_b = back.attributes<ops::Matmul>().transpose_b;
  const ValueId a = back.input(0);
  const ValueId b = back.input(1);
  const ValueId dy = back.output_gradient();
  // The weight, usually b, goes first: its reduction can then overlap the other product.
  if (back.Wants(1)) {
    back.Give(1, transpose_b ? EmitMatmul(back, dy, true, a, transpose_a, back.type(b))
                             : EmitMatmul(back, a, !transpose_a, dy, false, back.type(b)));
  }
  if (back.Wants(0)) {
    back.Give(0, transpose_a ? EmitMatmul(back, b, transpose_b, dy, true, back.type(a))
                             : EmitMatmul(back, dy, false, b, !transpose_b, back.type(a)));
  }
}

double MatmulFlops(const Op& op, std::span<const Shape> shapes) {
  const int64_t batches = ElementCount(*Broadcast(Leading(shapes[0]), Leading(shapes[1])));
  const int64_t depth = Columns(shapes[0], op.As<ops::Matmul>().transpose_a);
  return 2.0 * static_cast<double>(batches) * static_cast<double>(depth) *
         static_cast<double>(Rows(shapes.back(), false) * Columns(shapes.back(), false));
}

}  // namespace

void DefineMatmulOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kMatmul, {2, 2, BuildMatmul});
  table.Define(ops::kMatmul, ThatAdds<ops::Matmul>({.inputs = 2,
                                                    .infer = InferMatmul,
                                                    .resize = ResizeLeadingAxes,
                                                    .sharding = MatmulSharding,
                                                    .gradient = MatmulGradient,
                                                    .flops = MatmulFlops,
                                                    .precisions = {{kBF16}, {kEither}},
                                                    .math_mode = Field<&ops::Matmul::mode>,
                                                    .is_fused = IsFused}));
}

}  // namespace troupe
