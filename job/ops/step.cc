// The ops around a model that make a step of it: its sources, its communication, its update and its
// results. Passes emit them; a job cannot name them.

#include "job/kinds/step.h"

#include "job/kinds/training.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

template <typename Attributes>
OpDefinition SourceOf() {
  return {.inputs = 0,
          .infer = [](const Op& op, const InputTypes&) { return One(op.As<Attributes>().type); },
          .resize =
              [](Op& op, const OperandShapes& operands) {
                op.Edit<Attributes>().type.shape = *operands.shapes[0];
              }};
}

Inferred InferBucket(const Op& /*op*/, const InputTypes& inputs) {
  OutputTypes outputs;
  for (size_t index = 0; index < inputs.size(); ++index) outputs.push_back(inputs[index]);
  return outputs;
}

Inferred InferSquaredNorm(const Op& /*op*/, const InputTypes& inputs) {
  return OneIf(AllFloat(inputs), {DType::kF32, {static_cast<int64_t>(inputs.size())}});
}

Inferred InferSettings(const Op& op, const InputTypes& /*inputs*/) {
  return One({DType::kF32, {op.As<ops::ReadSettings>().rows, ops::kFloatsInUpdateSettings}});
}

Inferred InferFactors(const Op& /*op*/, const InputTypes& inputs) {
  return OneIf(IsFloats(inputs[0], {1}) && IsFloats(inputs[1], {1}),
               {DType::kF32, {ops::kFloatsInUpdateFactors}});
}

// All that follows the factors, the settings and the gradient is changed in place.
template <typename Attributes>
Inferred InferUpdate(const Op& op, const InputTypes& inputs) {
  const Shape& settings = inputs.shape(1);
  if (!AllFloat(inputs) || inputs.shape(0) != Shape{ops::kFloatsInUpdateFactors} ||
      settings.size() != 2 || settings[0] <= op.As<Attributes>().row ||
      settings[1] != ops::kFloatsInUpdateSettings) {
    return std::nullopt;
  }
  OutputTypes outputs;
  for (size_t index = ops::kUpdatedInput; index < inputs.size(); ++index) {
    if (inputs.shape(index) != inputs.shape(2)) return std::nullopt;
    outputs.push_back(inputs[index]);
  }
  return outputs;
}

}  // namespace

void DefineStepOps(OpTable& table) {
  using enum Precision;
  constexpr auto kInPlace = OpDefinition::Storage::kInPlace;
  for (const auto kind : {ops::kInput, ops::kVariable, ops::kOptimizerState})
    table.Define(kind, SourceOf<ops::Source>());
  // Its blocks are graphs, so the passes handle it themselves.
  table.Define(proto::Op::kWhileLoop, {});
  table.Define(ops::kWhileLoop, {.variadic = true});
  table.Define(ops::kParameter, SourceOf<ops::Parameter>());

  table.Define(ops::kKeep,
               {.infer = InferSame, .sharding = [](const Graph& graph, const Node& node) {
                  return ShardingRule{ElementwiseFactors(graph, node)};
                }});
  table.Define(ops::kAccumulate, {.infer = InferSame,
                                  .sharding =
                                      [](const Graph& graph, const Node& node) {
                                        return ShardingRule{ElementwiseFactors(graph, node), {{0}}};
                                      },
                                  .reads_step = Always});
  table.Define(ops::kReshard, {.infer = InferSame, .precisions = {{kSame}, {kSame}}});
  table.Define(ops::kReshardInto, {.inputs = 2, .infer = InferSame, .storage = kInPlace});
  table.Define(ops::kBucket,
               {.variadic = true, .infer = InferBucket, .precisions = {{kSame}, {kSame}}});

  for (const auto kind : {ops::kReadFault, ops::kReadStop}) {
    table.Define(kind,
                 {.inputs = 0, .infer = [](const Op&, const InputTypes&) { return One({}); }});
  }
  table.Define(ops::kOutput, {.infer = InferSame});
  table.Define(ops::kReport, {.infer = [](const Op&, const InputTypes&) { return OutputTypes(); }});

  table.Define(ops::kSquaredNorm, {.variadic = true, .infer = InferSquaredNorm});
  table.Define(ops::kReadSettings, {.inputs = 0, .infer = InferSettings});
  table.Define(ops::kUpdateFactors, {.inputs = 2, .infer = InferFactors});
  table.Define(
      ops::kSgdUpdate,
      {.inputs = 4, .variadic = true, .infer = InferUpdate<ops::Sgd>, .storage = kInPlace});
  table.Define(
      ops::kAdamWUpdate,
      {.inputs = 6, .variadic = true, .infer = InferUpdate<ops::AdamW>, .storage = kInPlace});
  table.Define(ops::kBF16Copy, {.infer = InferSame, .precisions = {{kF32}, {kBF16}}});
}

}  // namespace troupe
