// Batch norm. In training its statistics span one micro-batch over all ranks, so it stays one node
// while micro-batches are cut, and then expands into sums that shard like any others.

#include <cmath>
#include <utility>

#include "job/kinds/elementwise.h"
#include "job/kinds/images.h"
#include "job/kinds/movement.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

// The values that one channel's statistics are taken over.
double CountOf(const Shape& shape) {
  return static_cast<double>(shape[0] * ElementCount(std::span(shape).subspan(2)));
}

absl::Status Check(const Builder& builder, Inputs inputs, double eps, double momentum) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  TROUPE_RETURN_IF_ERROR(RequireAxes(builder, inputs[0], 2));
  const int64_t channels = builder.shape(inputs[0])[1];
  for (const ValueId input : inputs.subspan(1)) {
    if (builder.shape(input) == Shape{channels}) continue;
    return Refusal(Describe(builder, input), " must have shape [", channels, "], axis 1 of ",
                   Describe(builder, inputs[0]));
  }

  if (!(eps >= 0 && std::isfinite(eps))) return Refusal("eps must be 0 or more, not ", eps);
  if (momentum >= 0 && momentum <= 1) return absl::OkStatus();
  return Refusal("momentum must be from 0 to 1, not ", momentum);
}

absl::Status CheckRunning(const Builder& builder, ValueId value) {
  for (const Variable& variable : builder.graph().variables) {
    if (variable.value != value || variable.trained) continue;
    if (!variable.stored_as_bf16) return absl::OkStatus();
    return Refusal("training updates '", variable.names[0], "', so it must be F32");
  }
  return Refusal("training updates ", Describe(builder, value),
                 ", so it must be a frozen variable, and the op must be outside any loop");
}

absl::StatusOr<ValueId> BuildBatchNorm(Builder& builder, Inputs inputs, const proto::Op& op) {
  const proto::BatchNorm& written = op.batch_norm();
  const double eps = written.has_eps() ? written.eps() : 1e-5;
  const double momentum = written.has_momentum() ? written.momentum() : 0.1;
  TROUPE_RETURN_IF_ERROR(Check(builder, inputs, eps, momentum));
  if (!builder.context().training || written.frozen()) {
    return builder.Emit(ops::kBatchNormApply({eps}), {inputs.begin(), inputs.end()});
  }
  if (CountOf(builder.shape(inputs[0])) < 2) {
    return Refusal("training needs more than one value a channel, but x is ",
                   ToString(builder.shape(inputs[0])));
  }
  const ValueId y =
      builder.Emit(ops::kBatchNorm({eps, written.per_rank()}), {inputs[0], inputs[1], inputs[2]});
  for (const int index : {0, 1}) {
    TROUPE_RETURN_IF_ERROR(CheckRunning(builder, inputs[3 + index]));
    builder.graph().effects.push_back(
        builder.Emit(ops::kMovingAverage({momentum}), {y + 1 + index, inputs[3 + index]}));
  }
  return builder.Emit(ops::kIdentity, {y});
}

// The statistics that it gives are those for the running averages: the variance is unbiased.
ValueIds Expand(Builder& builder, const Node& node) {
  const ValueId x = node.inputs[0];
  const auto [eps, per_rank] = node.op.As<ops::TrainingBatchNorm>();
  if (per_rank) {
    const ValueId y = builder.Emit(ops::kLocalBatchNorm({eps}), node.inputs);
    return {y, y + 1, y + 2};
  }
  const double count = CountOf(builder.shape(x));
  const ValueId mean = builder.Emit(ops::kChannelSum({1 / count}), {x});
  const ValueId variance =
      builder.Emit(ops::kChannelSum({.factor = 1 / count, .mean = {1}}), {x, mean});
  const ValueId y = builder.Emit(ops::kBatchNormApply({eps}),
                                 {x, node.inputs[1], node.inputs[2], mean, variance});
  return {y, mean, builder.Scale(variance, count / std::max(count - 1, 1.0))};
}

void BatchNormGradient(Backward& back) {
  const ValueId first = back.Emit(
      ops::kBatchNormBackward(back.attributes<ops::TrainingBatchNorm>()),
      {back.output_gradient(), back.input(0), back.input(1), back.output(1), back.output(2)});
  for (int input = 0; input < 3; ++input) back.Give(input, first + input);
}

ValueIds ExpandBackward(Builder& builder, const Node& node) {
  const ValueId dy = node.inputs[0];
  const ValueId x = node.inputs[1];
  const ValueId weight = node.inputs[2];
  const ValueId mean = node.inputs[3];
  const auto [eps, per_rank] = node.op.As<ops::TrainingBatchNorm>();
  if (per_rank) {
    const ValueId dx = builder.Emit(ops::kLocalBatchNormBackward({eps}), {dy, x, weight});
    return {dx, dx + 1, dx + 2};
  }
  const double count = CountOf(builder.shape(x));
  const ValueId variance = builder.Scale(node.inputs[4], (count - 1) / count);
  const ValueId sums = builder.Emit(ops::kBatchNormSums({eps}), {dy, x, mean, variance});
  // The input's gradient needs the sums whole. As gradients they stay partial, and join the others.
  const ValueId dx = builder.Emit(
      ops::kBatchNormInputGradient({.eps = eps, .factor = 1 / count, .dweight = {5}, .dbias = {6}}),
      {dy, x, weight, mean, variance, builder.Emit(ops::kIdentity, {sums}),
       builder.Emit(ops::kIdentity, {sums + 1})});
  return {dx, sums, sums + 1};
}

// With given statistics. They can be trained too, like any input.
void ApplyGradient(Backward& back) {
  const double eps = back.attributes<ops::BatchNormApply>().eps;
  const ValueId dy = back.output_gradient();
  const ValueId weight = back.input(1);
  const ValueId variance = back.input(4);
  if (back.Wants(0)) {
    back.Give(0, back.Emit(ops::kBatchNormInputGradient({eps}),
                           {dy, back.input(0), weight, back.input(3), variance}));
  }

  const ValueId sums =
      back.Emit(ops::kBatchNormSums({eps}), {dy, back.input(0), back.input(3), variance});
  back.Give(1, sums);
  back.Give(2, sums + 1);
  const ValueId spread = back.Emit(ops::kAdd, {variance, back.Constant({}, eps)});
  const auto term = [&](ValueId sum, ValueId divisor, double factor) {
    return back.Scale(back.Emit(ops::kDiv, {back.Emit(ops::kMul, {sum, weight}), divisor}), factor);
  };
  back.Give(3, term(sums + 1, back.Emit(ops::kSqrt, {spread}), -1));
  back.Give(4, term(sums, spread, -0.5));
}

// Operands have x's axes, or only its channels. Of x's, the first `split_axes` can be split.
auto BatchNormSharding(size_t split_axes) {
  return [=](const Graph& graph, const Node& node) {
    std::vector<std::string> labels;
    for (const Shape* shape : graph.ShapesOf(node).shapes) {
      labels.push_back(shape->size() == 1 ? "B" : AxisLabels(std::min(split_axes, shape->size())));
      labels.back().resize(shape->size(), '_');
    }
    return ShardingRule{FactorsOf(labels)};
  };
}

template <typename Attributes>
bool HasChannelsLast(const Op& op) {
  const auto* attributes = op.If<Attributes>();
  return attributes != nullptr && attributes->channels_last;
}

// The first inputs and the first outputs have x's shape, as does an addend. The rest are
// [channels].
auto InferBatchNorm(size_t image_inputs, size_t image_outputs, size_t channel_outputs) {
  return [=](const Op& op, const InputTypes& inputs) -> Inferred {
    const Shape& x = inputs.shape(0);
    if (!AllFloat(inputs) || x.size() < 2) return std::nullopt;
    const bool channels_last = HasChannelsLast<ops::ChannelSum>(op) ||
                               HasChannelsLast<ops::BatchNorm>(op) ||
                               HasChannelsLast<ops::BatchNormApply>(op) ||
                               HasChannelsLast<ops::BatchNormInputGradient>(op);
    const Shape channels = {channels_last ? x.back() : x[1]};
    const auto* apply = op.If<ops::BatchNormApply>();
    for (int index = 1; index < inputs.size(); ++index) {
      const bool is_image =
          index < image_inputs || (apply != nullptr && index == apply->addend.index);
      if (inputs.shape(index) != (is_image ? x : channels)) return std::nullopt;
    }
    OutputTypes outputs(image_outputs, inputs[0]);
    outputs.resize(image_outputs + channel_outputs, {DType::kF32, channels});
    return outputs;
  };
}

// Every kernel here has a form with its channels last.
template <typename Attributes>
void DefineKernel(OpTable& table, ops::Kind<Attributes> kind, OpDefinition definition) {
  definition.to_channels_last = [](Op& op) { op.Edit<Attributes>().channels_last = true; };
  definition.is_fused = HasChannelsLast<Attributes>;
  table.Define(kind, std::move(definition));
}

}  // namespace

void DefineBatchNormOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kBatchNorm, {5, 5, BuildBatchNorm});
  table.Define(ops::kBatchNorm, {.inputs = 3,
                                 .infer = InferBatchNorm(1, 1, 2),
                                 .sharding = BatchNormSharding(2),
                                 .expand = Expand,
                                 .gradient = BatchNormGradient});
  table.Define(ops::kBatchNormBackward, {.inputs = 5,
                                         .infer = InferBatchNorm(2, 1, 2),
                                         .sharding = BatchNormSharding(2),
                                         .expand = ExpandBackward});
  const OperandPrecisions one_image = {{kEitherOnGpu, kF32}, {kEitherOnGpu, kF32}};
  const OperandPrecisions two_images = {{kEitherOnGpu, kEitherOnGpu, kF32}, {kEitherOnGpu, kF32}};
  DefineKernel(table, ops::kChannelSum,
               {.infer = InferBatchNorm(1, 0, 1),
                .sharding = BatchNormSharding(kMaxAxes),
                .precisions = {one_image.inputs}});
  DefineKernel(table, ops::kBatchNormApply,
               {.inputs = 5,
                .infer = InferBatchNorm(1, 1, 0),
                .sharding = BatchNormSharding(kMaxAxes),
                .gradient = ApplyGradient,
                .precisions = one_image});
  DefineKernel(table, ops::kBatchNormSums,
               {.inputs = 4,
                .infer = InferBatchNorm(2, 0, 2),
                .sharding = BatchNormSharding(kMaxAxes),
                .precisions = {two_images.inputs}});
  DefineKernel(table, ops::kBatchNormInputGradient,
               {.inputs = 5,
                .infer = InferBatchNorm(2, 1, 0),
                .sharding = BatchNormSharding(kMaxAxes),
                .precisions = two_images});
  DefineKernel(table, ops::kLocalBatchNorm,
               {.inputs = 3,
                .infer = InferBatchNorm(1, 1, 2),
                .sharding = BatchNormSharding(2),
                .precisions = one_image});
  DefineKernel(table, ops::kLocalBatchNormBackward,
               {.inputs = 3,
                .infer = InferBatchNorm(2, 1, 2),
                .sharding = BatchNormSharding(2),
                .precisions = two_images});
  table.Define(ops::kMovingAverage, {.inputs = 2,
                                     .infer = InferSame,
                                     .sharding = BatchNormSharding(1),
                                     .storage = OpDefinition::Storage::kInPlace});
}

}  // namespace troupe
