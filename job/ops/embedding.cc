// Table look-up. A shard of the table's rows gives zeros for the ids that it lacks, so a split
// vocabulary yields a partial sum and the table is never gathered.

#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

absl::StatusOr<ValueId> Build(Builder& builder, std::span<const ValueId> inputs,
                              Attributes attributes) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs.first(1)));
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs[1]));
  const TensorType& table = builder.type(inputs[0]);
  if (table.shape.size() != 2) {
    return Refusal("the table ", Describe(builder, inputs[0]), " must be [rows, width]");
  }
  if (attributes.Has("padding_index")) {
    const int64_t rows = table.shape[0];
    const int64_t index = attributes.Integer("padding_index");
    if (index < -rows || index >= rows) {
      return Refusal("padding_index ", index, " is not a row of ", Describe(builder, inputs[0]));
    }
    attributes.Set("padding_index", index < 0 ? index + rows : index);
  }
  Shape shape = builder.shape(inputs[1]);
  shape.push_back(table.shape[1]);
  return builder.Emit("embedding", {inputs[0], inputs[1]}, {{table.dtype, std::move(shape)}},
                      std::move(attributes));
}

std::string IdLabels(const Graph& graph, const Node& node) {
  return AxisLabels(graph.shape(node.inputs[1]).size());
}

}  // namespace

std::vector<OpDefinition> EmbeddingOps() {
  return {
      {.name = "embedding",
       .least_inputs = 2,
       .most_inputs = 2,
       .build = Build,
       .sharding =
           [](const Graph& graph, const Node& node) {
             const std::string ids = IdLabels(graph, node);
             return ShardingRule{FactorsOf({"vw", ids, ids + "w"}), {{0}}};
           },
       .gradient =
           [](Backward& back) {
             back.Give(0, back.Emit("embedding_backward", {back.output_gradient(), back.input(1)},
                                    {back.type(back.input(0))}, back.attributes()));
           },
       .accepts =
           [](const Graph& graph, const Node& node) {
             return absl::StrCat("ids from 0 to ", graph.shape(node.inputs[0])[0] - 1);
           },
       .widths = "e>w"},
      {.name = "embedding_backward",
       .sharding =
           [](const Graph& graph, const Node& node) {
             const std::string ids = IdLabels(graph, node);
             return ShardingRule{FactorsOf({ids + "w", ids, "vw"}), {{0}}};
           }},
  };
}

}  // namespace troupe
