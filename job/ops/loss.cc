// Losses, as a sum divided by a count that spans every rank and micro-batch. Each part of
// cross-entropy shards by itself, so a split vocabulary exchanges one number a token.

#include "job/kinds/elementwise.h"
#include "job/kinds/losses.h"
#include "job/kinds/reductions.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

absl::StatusOr<ValueId> BuildCrossEntropy(Builder& builder, std::span<const ValueId> inputs,
                                          const proto::Op& op) {
  const ValueId logits = inputs[0];
  const ValueId labels = inputs[1];
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs.first(1)));
  TROUPE_RETURN_IF_ERROR(RequireAxes(builder, logits, 1));
  TROUPE_RETURN_IF_ERROR(RequireInteger(builder, labels));
  const Shape& shape = builder.shape(logits);
  const Shape rows(shape.begin(), shape.end() - 1);
  if (builder.shape(labels) != rows) {
    return Refusal("the labels ", Describe(builder, labels), " must have shape ", ToString(rows),
                   ", that of the logits ", ToString(shape), " without their classes");
  }
  const proto::CrossEntropy& written = op.cross_entropy();
  const double smoothing = written.label_smoothing();
  if (!(smoothing >= 0 && smoothing <= 1)) {
    return Refusal("label_smoothing must be from 0 to 1, not ", smoothing);
  }
  ops::CrossEntropy loss = {.label_smoothing = smoothing};
  if (written.has_ignore_index()) loss.ignore_index = written.ignore_index();
  const auto losses = [&](ops::Kind<ops::CrossEntropy> kind) {
    const ValueId log_sum_exp = builder.Emit(ops::kLogSumExp({{std::ssize(rows)}}), {logits});
    return builder.Emit(kind(loss), {logits, labels, log_sum_exp});
  };
  if (written.per_token()) return losses(ops::kCrossEntropyTokens);
  const ValueId count = builder.Emit(ops::kCountLabels(loss), {labels});
  const ValueId divisor = builder.Emit(ops::kMeanDivisor, {count});
  const ValueId sum = smoothing == 0 ? losses(ops::kCrossEntropySum)
                                     : builder.SumTo(losses(ops::kCrossEntropyTokens), {});
  return builder.Emit(ops::kDiv, {sum, divisor});
}

absl::StatusOr<ValueId> BuildSquaredError(Builder& builder, std::span<const ValueId> inputs,
                                          const proto::Op& /*op*/) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  // Broadcasting [n, 1] against [n] would quietly compare every pair.
  if (builder.shape(inputs[0]) != builder.shape(inputs[1])) {
    return Refusal(Describe(builder, inputs[0]), " and ", Describe(builder, inputs[1]),
                   " must have one shape");
  }
  const ValueId error = builder.Emit(ops::kSub, {inputs[0], inputs[1]});
  const ValueId sum = builder.SumTo(builder.Emit(ops::kMul, {error, error}), {});
  return builder.Scale(sum, 1 / static_cast<double>(ElementCount(builder.shape(error))));
}

// The backward kernel covers the path through log-sum-exp too.
void CrossEntropyGradient(Backward& back) {
  back.Give(0, back.Emit(ops::kCrossEntropyBackward(back.attributes<ops::CrossEntropy>()),
                         {back.output_gradient(), back.input(0), back.input(1), back.input(2)}));
}

// `operands` have '*' for the labels' axes, and 'c' for the classes.
auto CrossEntropySharding(int labels_input, const std::vector<std::string>& operands) {
  return [=](const Graph& graph, const Node& node) {
    const std::string rows = AxisLabels(graph.shape(node.inputs[labels_input]).size());
    std::vector<std::string> labels = operands;
    for (std::string& operand : labels) {
      if (operand.starts_with('*')) operand.replace(0, 1, rows);
    }
    return ShardingRule{FactorsOf(labels)};
  };
}

ShardingRule CrossEntropyBackwardSharding(const Graph& graph, const Node& node) {
  const bool per_token = !graph.shape(node.inputs[0]).empty();
  return CrossEntropySharding(2, {per_token ? "*" : "", "*c", "*", "*_", "*c"})(graph, node);
}

auto AcceptedLabels(int logits_input) {
  return [=](const Graph& graph, const Node& node) {
    const int64_t classes = node.op.As<ops::CrossEntropy>().classes.value_or(
        graph.shape(node.inputs[logits_input]).back());
    return absl::StrCat("labels from 0 to ", classes - 1, ", or ",
                        node.op.As<ops::CrossEntropy>().ignore_index, " to ignore one");
  };
}

// Whether the inputs from `first` are logits, labels and, if there is another, their log-sum-exp.
bool AreLogitsAndLabels(const InputTypes& inputs, size_t first) {
  const TensorType& logits = inputs[first];
  const TensorType& labels = inputs[first + 1];
  if (!IsFloat(logits.dtype) || !IsInteger(labels.dtype) || logits.shape.empty() ||
      WithoutLastAxis(logits.shape) != labels.shape)
    return false;
  return inputs.size() == first + 2 ||
         SameType(inputs[first + 2], WithSize(logits, std::ssize(labels.shape), 1));
}

Inferred InferLosses(const Op& op, const InputTypes& inputs) {
  return OneIf(AreLogitsAndLabels(inputs, 0),
               {DType::kF32, op.Is(ops::kCrossEntropySum) ? Shape() : inputs.shape(1)});
}

Inferred InferGradient(const Op& op, const InputTypes& inputs) {
  if (!AreLogitsAndLabels(inputs, 1) ||
      !(IsFloats(inputs[0], {}) || IsFloats(inputs[0], inputs.shape(2))))
    return std::nullopt;
  if (op.Is(ops::kCrossEntropyBackward)) return One(inputs[1]);
  return OutputTypes{inputs[1], {DType::kF32, inputs.shape(2)}};
}

ops::OptionalInput Logits(const Op& /*op*/) { return {1}; }

}  // namespace

void DefineLossOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kCrossEntropy, {2, 2, BuildCrossEntropy});
  table.Define(proto::Op::kMeanSquaredError, {2, 2, BuildSquaredError});

  const OperandPrecisions reads_logits = {{kEither, kF32}, {kF32}};
  table.Define(ops::kCrossEntropySum, {.inputs = 3,
                                       .infer = InferLosses,
                                       .sharding = CrossEntropySharding(1, {"*c", "*", "*_", ""}),
                                       .gradient = CrossEntropyGradient,
                                       .accepts = AcceptedLabels(0),
                                       .precisions = reads_logits});
  table.Define(ops::kCrossEntropyTokens,
               {.inputs = 3,
                .infer = InferLosses,
                .sharding = CrossEntropySharding(1, {"*c", "*", "*_", "*"}),
                .gradient = CrossEntropyGradient,
                .accepts = AcceptedLabels(0),
                .precisions = reads_logits});
  table.Define(ops::kCrossEntropyBackward, {.inputs = 4,
                                            .infer = InferGradient,
                                            .sharding = CrossEntropyBackwardSharding,
                                            .spare_input = Logits,
                                            .precisions = {{kF32, kEither, kF32}, {kEither}}});
  table.Define(ops::kCrossEntropyAndGradient, {.inputs = 3,
                                               .infer = InferGradient,
                                               .accepts = AcceptedLabels(1),
                                               .spare_input = Logits,
                                               .precisions = {{kF32, kEither}, {kEither, kF32}},
                                               .is_fused = Always});
  table.Define(ops::kCountLabels, {.infer =
                                       [](const Op&, const InputTypes& inputs) {
                                         return OneIf(IsInteger(inputs[0].dtype), {DType::kI64});
                                       },
                                   .sharding = CrossEntropySharding(0, {"*", ""})});
  table.Define(ops::kCountCorrect, {.inputs = 2,
                                    .infer =
                                        [](const Op&, const InputTypes& inputs) {
                                          return OneIf(AreLogitsAndLabels(inputs, 0),
                                                       {DType::kI64});
                                        },
                                    .sharding = CrossEntropySharding(1, {"*_", "*", ""}),
                                    .precisions = reads_logits});
  table.Define(ops::kMeanDivisor, {.infer =
                                       [](const Op&, const InputTypes& inputs) {
                                         return OneIf(inputs[0] == TensorType{DType::kI64},
                                                      {DType::kF32});
                                       },
                                   .sharding = CrossEntropySharding(0, {"", ""})});
}

}  // namespace troupe
