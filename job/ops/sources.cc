// Ops with no input whose elements differ: those written in the job, and random ones.

#include "job/kinds/sources.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

absl::StatusOr<ValueId> BuildLiteral(Builder& builder, Inputs /*inputs*/, const proto::Op& op) {
  static_assert(std::endian::native == std::endian::little);
  ops::Literal literal = {
      {static_cast<DType>(op.literal().dtype()), ShapeFrom(op.literal().shape())}};
  TROUPE_RETURN_IF_ERROR(CheckType(literal.type));
  const std::string& data = op.literal().data();
  if (std::ssize(data) != literal.type.bytes()) {
    return Refusal(NameOf(literal.type.dtype), " ", ToString(literal.type.shape), " takes ",
                   literal.type.bytes(), " bytes of data, not ", data.size());
  }
  const auto is_bit = [](char byte) { return byte == 0 || byte == 1; };
  if (literal.type.dtype == DType::kBool && !std::ranges::all_of(data, is_bit))
    return Refusal("each byte of BOOL data must be 0 or 1");
  literal.words.resize(DivideRoundingUp(std::ssize(data), sizeof(int64_t)));
  std::ranges::copy(data, reinterpret_cast<char*>(literal.words.data()));
  return builder.Emit(ops::kLiteral(std::move(literal)));
}

Inferred InferLiteral(const Op& op, const InputTypes& /*inputs*/) {
  const auto& [type, words] = op.As<ops::Literal>();
  return OneIf(type.bytes() <= std::ssize(std::as_bytes(std::span(words))), type);
}

absl::StatusOr<ValueId> BuildUniform(Builder& builder, Inputs /*inputs*/, const proto::Op& op) {
  Shape shape = ShapeFrom(op.uniform().shape());
  TROUPE_RETURN_IF_ERROR(CheckShape(shape));
  return builder.Emit(ops::kUniform({std::move(shape), builder.Random()}));
}

}  // namespace

void DefineSourceOps(OpTable& table) {
  table.Define(proto::Op::kLiteral, {0, 0, BuildLiteral});
  table.Define(ops::kLiteral,
               {.inputs = 0, .infer = InferLiteral, .sharding = [](const Graph&, const Node&) {
                  return ShardingRule();
                }});
  table.Define(proto::Op::kUniform, {0, 0, BuildUniform});
  table.Define(
      ops::kUniform,
      {.inputs = 0,
       .infer = [](const Op& op,
                   const InputTypes&) { return One({DType::kF32, op.As<ops::Uniform>().shape}); },
       .resize =
           [](Op& op, const OperandShapes& operands) {
             op.Edit<ops::Uniform>().shape = *operands.shapes[0];
           },
       .sharding = [](const Graph& graph,
                      const Node& node) { return ShardingRule{ElementwiseFactors(graph, node)}; },
       .random = Field<&ops::Uniform::random>,
       .reads_step = Always});
}

}  // namespace troupe
