// Softmax, layer norm and RMS norm: ops that need one whole axis.

#include <algorithm>
#include <cmath>
#include <utility>

#include "job/kinds/layers.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

absl::StatusOr<ValueId> BuildSoftmax(Builder& builder, Inputs inputs, const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(op.softmax(), builder.shape(inputs[0])));
  return builder.Emit(ops::kSoftmax({axis}), {inputs[0]});
}

Inferred InferSoftmax(const Op& op, const InputTypes& inputs) {
  if (!IsFloat(inputs[0].dtype) || !HasAxis(inputs.shape(0), op.As<ops::Axis>().axis))
    return std::nullopt;
  return InferSame(op, inputs);
}

ShardingRule SoftmaxSharding(const Graph& graph, const Node& node) {
  return {FactorsBeside(node.op.As<ops::Axis>().axis, graph, node)};
}

// A norm's outputs are its result and `statistics` values for each row, which its gradient reads.
struct Norm {
  ops::Kind<ops::Norm> kind;
  ops::Kind<ops::NormBackward> backward;
  int statistics = 0;

  absl::StatusOr<ValueId> Build(Builder& builder, Inputs inputs, const proto::Op& op) const {
    TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
    TROUPE_RETURN_IF_ERROR(RequireAxes(builder, inputs[0], 1));
    const Shape& shape = builder.shape(inputs[0]);
    for (const ValueId parameter : inputs.subspan(1)) {
      if (builder.shape(parameter) != Shape{shape.back()}) {
        return Refusal(Describe(builder, parameter), " must have shape [", shape.back(),
                       "], the last axis of ", Describe(builder, inputs[0]));
      }
    }
    const proto::Norm& written = op.has_layer_norm() ? op.layer_norm() : op.rms_norm();
    const double eps = written.has_eps() ? written.eps() : 1e-5;
    if (!(eps >= 0 && std::isfinite(eps))) return Refusal("eps must be 0 or more, not ", eps);
    ops::Norm norm = {eps};
    if (inputs.size() > 2) norm.bias = {2};
    return builder.Emit(kind(norm), {inputs.begin(), inputs.end()});
  }

  Inferred Infer(const Op& op, const InputTypes& inputs) const {
    const auto& norm = op.As<ops::Norm>();
    const Shape& x = inputs.shape(0);
    if (!AllFloat(inputs) || x.empty() || inputs.shape(1) != Shape{x.back()} ||
        (norm.bias && inputs.shape(norm.bias.index) != inputs.shape(1)) ||
        (norm.addend && (inputs.shape(norm.addend.index) != x || !norm.sum))) {
      return std::nullopt;
    }
    OutputTypes outputs = {inputs[0]};
    outputs.resize(1 + statistics, {DType::kF32, WithoutLastAxis(x)});
    if (norm.sum) outputs.push_back(inputs[0]);
    return outputs;
  }

  Inferred InferBackward(const Op& op, const InputTypes& inputs) const {
    const auto& norm = op.As<ops::NormBackward>();
    const Shape& x = inputs.shape(1);
    if (!AllFloat(inputs) || x.empty() || inputs.shape(0) != x ||
        inputs.shape(2) != Shape{x.back()} ||
        (norm.addend && inputs.shape(norm.addend.index) != x)) {
      return std::nullopt;
    }
    for (int index = 3; index < 3 + statistics; ++index) {
      if (inputs.shape(index) != WithoutLastAxis(x)) return std::nullopt;
    }
    OutputTypes outputs = {inputs[1], inputs[2]};
    const auto add = [&](ops::OptionalOutput output, const TensorType& type) {
      if (!output) return;
      outputs.resize(std::max<size_t>(outputs.size(), output.index + 1));
      outputs[output.index] = type;
    };
    add(norm.dbias, inputs[2]);
    add(norm.bf16_copy, inputs[1]);
    add(norm.column_sums, ColumnSumsOf(x));
    return outputs;
  }

  void Gradient(Backward& back) const {
    const Node& forward = back.forward();
    ValueIds inputs = {back.output_gradient(), back.input(0), back.input(1)};
    inputs.insert(inputs.end(), forward.outputs.begin() + 1, forward.outputs.end());
    ops::NormBackward norm;
    if (back.attributes<ops::Norm>().bias) norm.dbias = {2};
    const ValueId first = back.Emit(backward(norm), std::move(inputs));
    for (int input = 0; input < forward.inputs.size(); ++input) back.Give(input, first + input);
  }

  ShardingRule Sharding(const Graph& graph, const Node& node) const {
    const std::string rows = AxisLabels(graph.shape(node.inputs[0]).size() - 1);
    std::vector<std::string> labels = {rows + "_"};
    labels.resize(node.inputs.size(), "_");
    labels.push_back(rows + "_");
    labels.resize(labels.size() + statistics, rows);
    return {FactorsOf(labels)};
  }

  ShardingRule BackwardSharding(const Graph& graph, const Node& node) const {
    const std::string rows = AxisLabels(graph.shape(node.inputs[0]).size() - 1);
    std::vector<std::string> labels = {rows + "_", rows + "_", "_"};
    labels.resize(labels.size() + statistics, rows);
    labels.push_back(rows + "_");
    labels.resize(node.inputs.size() + node.outputs.size(), "_");
    return {FactorsOf(labels), {{0}}};
  }
};

}  // namespace

void DefineNormalizationOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kSoftmax, {.build = BuildSoftmax});
  table.Define(ops::kSoftmax,
               {.infer = InferSoftmax, .sharding = SoftmaxSharding, .gradient = [](Backward& back) {
                  back.Give(0, back.Emit(ops::kSoftmaxBackward(back.attributes<ops::Axis>()),
                                         {back.output_gradient(), back.output()}));
                }});
  table.Define(
      ops::kSoftmaxBackward,
      {.inputs = 2, .infer = InferSoftmax, .sharding = [](const Graph& graph, const Node& node) {
         return ShardingRule{SoftmaxSharding(graph, node).factors, {{0}}};
       }});

  const Norm layer_norm = {ops::kLayerNorm, ops::kLayerNormBackward, 2};
  const Norm rms_norm = {ops::kRmsNorm, ops::kRmsNormBackward, 1};
  table.Define(proto::Op::kLayerNorm, {2, 3, std::bind_front(&Norm::Build, layer_norm)});
  table.Define(proto::Op::kRmsNorm, {2, 2, std::bind_front(&Norm::Build, rms_norm)});
  for (const Norm& norm : {layer_norm, rms_norm}) {
    table.Define(norm.kind, {.inputs = 2,
                             .infer = std::bind_front(&Norm::Infer, norm),
                             .sharding = std::bind_front(&Norm::Sharding, norm),
                             .gradient = std::bind_front(&Norm::Gradient, norm),
                             .precisions = {{kEither, kF32}, {kEither, kF32}},
                             .is_fused = [](const Op& op) {
                               return static_cast<bool>(op.As<ops::Norm>().addend);
                             }});
    table.Define(norm.backward, {.inputs = 3 + norm.statistics,
                                 .infer = std::bind_front(&Norm::InferBackward, norm),
                                 .sharding = std::bind_front(&Norm::BackwardSharding, norm),
                                 .precisions = {{kEither, kEither, kF32}, {kEither, kF32}},
                                 .is_fused = [](const Op& op) {
                                   const auto& backward = op.As<ops::NormBackward>();
                                   return backward.addend || backward.bf16_copy ||
                                          backward.column_sums;
                                 }});
  }
}

}  // namespace troupe
