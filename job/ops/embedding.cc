// Table look-up. A shard of the table's rows gives zeros for the ids that it lacks, so a split
// vocabulary yields a partial sum and the table is never gathered.

#include <utility>

#include "job/kinds/indexing.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

absl::StatusOr<ValueId> BuildEmbedding(Builder& builder, std::span<const ValueId> inputs,
                                       const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs.first(1)));
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs[1]));
  const TensorType& table = builder.type(inputs[0]);
  if (table.shape.size() != 2) {
    return Refusal("the table ", Describe(builder, inputs[0]), " must be [rows, width]");
  }
  const int64_t rows = table.shape[0];
  ops::Embedding embedding = {rows};
  if (op.embedding().has_padding_index()) {
    const int64_t index = op.embedding().padding_index();
    if (index < -rows || index >= rows) {
      return Refusal("padding_index ", index, " is not a row of ", Describe(builder, inputs[0]));
    }
    embedding.padding_index = index < 0 ? index + rows : index;
  }
  return builder.Emit(ops::kEmbedding(embedding), {inputs[0], inputs[1]});
}

Inferred InferEmbedding(const Op& op, const InputTypes& inputs) {
  const Shape& table = inputs.shape(0);
  if (table.size() != 2 || table[0] != op.As<ops::Embedding>().rows) return std::nullopt;
  Shape shape = inputs.shape(1);
  shape.push_back(table[1]);
  return OneIf(IsFloat(inputs[0].dtype) && IsInteger(inputs[1].dtype),
               {inputs[0].dtype, std::move(shape)});
}

Inferred InferEmbeddingBackward(const Op& op, const InputTypes& inputs) {
  const Shape& dy = inputs.shape(0);
  if (dy.empty() || WithoutLastAxis(dy) != inputs.shape(1)) return std::nullopt;
  const auto& embedding = op.As<ops::Embedding>();
  const TensorType table = {inputs[0].dtype, {embedding.rows, dy.back()}};
  if (embedding.addend && inputs[embedding.addend.index] != table) return std::nullopt;
  return OneIf(IsFloat(inputs[0].dtype) && IsInteger(inputs[1].dtype), table);
}

// The table, or its gradient, is that operand.
auto ResizeEmbeddingAs(int table) {
  return [=](Op& op, const OperandShapes& operands) {
    op.Edit<ops::Embedding>().rows = (*operands.shapes[table])[0];
  };
}

void EmbeddingGradient(Backward& back) {
  back.Give(0, back.Emit(ops::kEmbeddingBackward(back.attributes<ops::Embedding>()),
                         {back.output_gradient(), back.input(1)}));
}

std::string IdLabels(const Graph& graph, const Node& node) {
  return AxisLabels(graph.shape(node.inputs[1]).size());
}

}  // namespace

void DefineEmbeddingOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kEmbedding, {2, 2, BuildEmbedding});
  table.Define(ops::kEmbedding,
               {.inputs = 2,
                .infer = InferEmbedding,
                .resize = ResizeEmbeddingAs(0),
                .sharding =
                    [](const Graph& graph, const Node& node) {
                      const std::string ids = IdLabels(graph, node);
                      return ShardingRule{FactorsOf({"vw", ids, ids + "w"}), {{0}}};
                    },
                .gradient = EmbeddingGradient,
                .accepts =
                    [](const Graph& graph, const Node& node) {
                      return absl::StrCat("ids from 0 to ", graph.shape(node.inputs[0])[0] - 1);
                    },
                .precisions = {{kEither}, {kF32}}});
  table.Define(
      ops::kEmbeddingBackward,
      ThatAdds<ops::Embedding>(
          {.inputs = 2,
           .infer = InferEmbeddingBackward,
           .resize = ResizeEmbeddingAs(2),
           .sharding =
               [](const Graph& graph, const Node& node) {
                 const std::string ids = IdLabels(graph, node);
                 return ShardingRule{FactorsOf({ids + "w", ids, "vw"}), {{0}}};
               },
           .is_fused =
               [](const Op& op) { return static_cast<bool>(op.As<ops::Embedding>().addend); }}));
}

}  // namespace troupe
