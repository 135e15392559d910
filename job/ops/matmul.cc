// Matrix products. Leading axes that the output lacks are summed, so that both gradients are
// products too, with no batch of weight gradients in between.

#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

Shape Leading(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }
int64_t Rows(const Shape& shape, bool transposed) { return shape.end()[transposed ? -1 : -2]; }
int64_t Columns(const Shape& shape, bool transposed) { return Rows(shape, !transposed); }

ValueId Product(Builder& builder, ValueId a, bool transpose_a, ValueId b, bool transpose_b,
                TensorType output) {
  return builder.Emit(
      "matmul", {a, b}, {std::move(output)},
      {{"transpose_a", int64_t{transpose_a}}, {"transpose_b", int64_t{transpose_b}}});
}

absl::StatusOr<ValueId> Build(Builder& builder, std::span<const ValueId> inputs,
                              const Attributes& attributes) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  for (const ValueId input : inputs) TROUPE_RETURN_IF_ERROR(RequireAxes(builder, input, 2));
  const Shape& a = builder.shape(inputs[0]);
  const Shape& b = builder.shape(inputs[1]);
  const bool transpose_a = attributes.Flag("transpose_a");
  const bool transpose_b = attributes.Flag("transpose_b");
  const auto refuse = [&](std::string_view advice) {
    return Refusal("cannot multiply ", ToString(a), transpose_a ? " transposed" : "", " by ",
                   ToString(b), transpose_b ? " transposed" : "", advice);
  };
  if (Columns(a, transpose_a) != Rows(b, transpose_b)) {
    if (Columns(a, transpose_a) != Columns(b, transpose_b)) return refuse("");
    return refuse(transpose_b ? "; is transpose_b needed?" : "; did you mean transpose_b?");
  }
  absl::StatusOr<Shape> shape = Broadcast(Leading(a), Leading(b));
  if (!shape.ok()) return refuse(": their leading axes do not broadcast");
  shape->push_back(Rows(a, transpose_a));
  shape->push_back(Columns(b, transpose_b));
  return Product(builder, inputs[0], transpose_a, inputs[1], transpose_b,
                 {builder.type(inputs[0]).dtype, *std::move(shape)});
}

ShardingRule Sharding(const Graph& graph, const Node& node) {
  const Shape a = Leading(graph.shape(node.inputs[0]));
  const Shape b = Leading(graph.shape(node.inputs[1]));
  const Shape batch = *Broadcast(a, b);
  return {
      FactorsOf({BroadcastLabels(a, batch) + (node.attributes.Flag("transpose_a") ? "ki" : "ik"),
                 BroadcastLabels(b, batch) + (node.attributes.Flag("transpose_b") ? "jk" : "kj"),
                 BroadcastLabels(Leading(graph.shape(node.outputs[0])), batch) + "ij"}),
      {{0}, {1}}};
}

void Gradient(Backward& back) {
  const bool transpose_a = back.attributes().Flag("transpose_a");
  const bool transpose_b = back.attributes().Flag("transpose_b");
  const ValueId a = back.input(0);
  const ValueId b = back.input(1);
  const ValueId dy = back.output_gradient();
  // The weight, usually b, goes first: its reduction can then overlap the other product.
  if (back.Wants(1)) {
    back.Give(1, transpose_b ? Product(back, dy, true, a, transpose_a, back.type(b))
                             : Product(back, a, !transpose_a, dy, false, back.type(b)));
  }
  if (back.Wants(0)) {
    back.Give(0, transpose_a ? Product(back, b, transpose_b, dy, true, back.type(a))
                             : Product(back, dy, false, b, !transpose_b, back.type(a)));
  }
}

double Flops(const Attributes& attributes, std::span<const Shape> shapes) {
  const int64_t batches = ElementCount(*Broadcast(Leading(shapes[0]), Leading(shapes[1])));
  const int64_t depth = Columns(shapes[0], attributes.Flag("transpose_a"));
  return 2.0 * static_cast<double>(batches) * static_cast<double>(depth) *
         static_cast<double>(Rows(shapes.back(), false) * Columns(shapes.back(), false));
}

}  // namespace

std::vector<OpDefinition> MatmulOps() {
  return {{.name = "matmul",
           .least_inputs = 2,
           .most_inputs = 2,
           .build = Build,
           .sharding = Sharding,
           .gradient = Gradient,
           .flops = Flops,
           .widths = "n>e"}};
}

}  // namespace troupe
