// Scaled dot-product attention. Samples and heads can be split; with grouped queries the heads
// split in whole groups, because a factor's axes are cut into equally many blocks.

#include <cmath>
#include <utility>

#include "job/kinds/elementwise.h"
#include "job/kinds/gpu_workspace.h"
#include "job/kinds/layers.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

constexpr size_t kFirstMask = 3;  // Among the inputs.

absl::Status CheckMasks(const Builder& builder, std::span<const ValueId> inputs,
                        const proto::Attention& written) {
  const bool key_mask = written.key_mask();
  const bool segment_ids = written.segment_ids();
  if (inputs.size() != kFirstMask + (key_mask ? 1 : 0) + (segment_ids ? 1 : 0)) {
    return Refusal("takes q, k, v", key_mask ? ", a key mask" : "",
                   segment_ids ? ", segment ids" : "", ", but has ", inputs.size(),
                   " inputs; key_mask and segment_ids say which follow v");
  }
  const Shape& q = builder.shape(inputs[0]);
  const Shape& k = builder.shape(inputs[1]);
  if (key_mask) TROUPE_RETURN_IF_ERROR(RequireBool(builder, inputs[kFirstMask]));
  if (segment_ids) {
    TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs.back()));
    if (q[2] != k[2]) {
      return Refusal("segment ids need as many queries as keys, not ", q[2], " and ", k[2]);
    }
  }
  for (const ValueId mask : inputs.subspan(kFirstMask)) {
    if (const Shape wanted = {k[0], k[2]}; builder.shape(mask) != wanted) {
      return Refusal(Describe(builder, mask), " must be [batch, keys], which is ",
                     ToString(wanted));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ValueId> Build(Builder& builder, std::span<const ValueId> inputs,
                              const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs.first(kFirstMask)));
  for (const ValueId input : inputs.first(kFirstMask)) {
    if (builder.shape(input).size() != 4) {
      return Refusal(Describe(builder, input), " must be [batch, heads, time, width]");
    }
  }
  const Shape& q = builder.shape(inputs[0]);
  const Shape& k = builder.shape(inputs[1]);
  const Shape& v = builder.shape(inputs[2]);
  const auto refuse = [&](std::string_view why) {
    return Refusal("q is ", ToString(q), ", k is ", ToString(k), " and v is ", ToString(v),
                   ", but ", why);
  };
  if (q[0] != k[0] || q[3] != k[3]) return refuse("q and k must agree in batch and width");
  if (k[0] != v[0] || k[1] != v[1] || k[2] != v[2]) {
    return refuse("k and v must agree in batch, heads and time");
  }
  if (k[1] == 0 || q[1] % k[1] != 0) return refuse("q's heads must be a multiple of k's");
  if (k[2] == 0 || k[3] == 0) return refuse("k's time and width must not be 0");
  const proto::Attention& written = op.attention();
  TROUPE_RETURN_IF_ERROR(CheckMasks(builder, inputs, written));
  ops::Attention attention = {
      .causal = written.causal(),
      .scale = written.has_scale() ? written.scale() : 1 / std::sqrt(static_cast<double>(q[3])),
      .dropout = builder.context().training ? written.dropout() : 0,
      .random = builder.Random()};
  if (!std::isfinite(attention.scale))
    return Refusal("scale must be finite, not ", attention.scale);
  TROUPE_RETURN_IF_ERROR(RequireRate("dropout", written.dropout()));
  int next = kFirstMask;
  if (written.key_mask()) attention.key_mask = {next++};
  if (written.segment_ids()) attention.segment_ids = {next};
  return builder.Emit(ops::kAttention(attention), {inputs.begin(), inputs.end()});
}

// The forward op's outputs, where q, k and v are the inputs from `first`.
Inferred InferFrom(size_t first, const ops::Attention& attention, const InputTypes& inputs) {
  const int heads = attention.time_major ? 2 : 1;
  const int time = 3 - heads;
  for (size_t index = first; index < first + 3; ++index) {
    if (!IsFloat(inputs[index].dtype) || inputs.shape(index).size() != 4) return std::nullopt;
  }
  Shape y = inputs.shape(first);
  const Shape& k = inputs.shape(first + 1);
  const Shape& v = inputs.shape(first + 2);
  if (attention.packed_heads) {
    if (!attention.time_major || y != k || y != v) return std::nullopt;
    y[heads] = *attention.packed_heads;
  } else if (y[0] != k[0] || y[3] != k[3] || WithoutLastAxis(k) != WithoutLastAxis(v) ||
             k[heads] == 0 || y[heads] % k[heads] != 0) {
    return std::nullopt;
  }
  const Shape mask = {k[0], k[time]};
  if (attention.key_mask && inputs[attention.key_mask.index] != TensorType{DType::kBool, mask})
    return std::nullopt;
  if (const ops::OptionalInput ids = attention.segment_ids;
      ids && (!IsInteger(inputs[ids.index].dtype) || inputs.shape(ids.index) != mask)) {
    return std::nullopt;
  }
  y[3] = v[3];
  return OutputTypes{{inputs[first].dtype, y}, {DType::kF32, {y[0], y[heads], y[time]}}};
}

Inferred Infer(const Op& op, const InputTypes& inputs) {
  return InferFrom(0, op.As<ops::Attention>(), inputs);
}

Inferred InferBackward(const Op& op, const InputTypes& inputs) {
  const auto& attention = op.As<ops::Attention>();
  const Inferred forward = InferFrom(1, attention, inputs);
  if (!forward || !SameType(inputs[0], (*forward)[0]) || !SameType(inputs[4], (*forward)[0]) ||
      !SameType(inputs[5], (*forward)[1])) {
    return std::nullopt;
  }
  return attention.packed_heads ? One(inputs[1]) : OutputTypes{inputs[1], inputs[2], inputs[3]};
}

ShardingRule Sharding(const Graph& graph, const Node& node) {
  std::vector<std::string> labels;
  for (const Shape* shape : graph.ShapesOf(node).shapes) {
    const bool is_mask = shape->size() == 2;
    labels.push_back(is_mask ? "b_" : std::string("bh__").substr(0, shape->size()));
  }
  return {FactorsOf(labels)};
}

void Gradient(Backward& back) {
  const ValueId q = back.input(0);
  const ValueId k = back.input(1);
  const ValueId v = back.input(2);
  std::vector<ValueId> inputs = {back.output_gradient(), q, k, v, back.output(0), back.output(1)};
  ops::Attention attention = back.attributes<ops::Attention>();
  for (ops::OptionalInput* mask : {&attention.key_mask, &attention.segment_ids}) {
    if (!*mask) continue;
    inputs.push_back(back.input(mask->index));
    mask->index = static_cast<int>(inputs.size()) - 1;
  }
  const ValueId first = back.Emit(ops::kAttentionBackward(attention), std::move(inputs));
  for (int input = 0; input < 3; ++input) back.Give(input, first + input);
}

// Each of `products` multiplies a [queries, keys] matrix into or out of the width.
auto Flops(int first_input, int products) {
  return [=](const Op& op, std::span<const Shape> shapes) {
    const auto& attention = op.As<ops::Attention>();
    Shape q = shapes[first_input];
    if (attention.packed_heads) q[2] = *attention.packed_heads;
    const int64_t keys = shapes[first_input + 1][attention.time_major ? 1 : 2];
    return (attention.causal ? 1.0 : 2.0) * products * static_cast<double>(ElementCount(q)) *
           static_cast<double>(keys);
  };
}

int64_t BackwardWorkspace(const Op& op, std::span<const TensorType> operands) {
  const auto& attention = op.As<ops::Attention>();
  const bool tiled = operands[0].dtype != DType::kBF16 || attention.dropout > 0 ||
                     attention.key_mask || attention.segment_ids;
  if (tiled || ElementCount(operands[0].shape) == 0) return 0;
  const int head_axis = attention.time_major ? 2 : 1;
  const int time_axis = 3 - head_axis;
  const Shape& dy = operands[0].shape;
  const Shape& k = operands[2].shape;
  const int64_t heads = dy[head_axis];
  const int64_t groups = attention.packed_heads ? (k[head_axis] - heads) / 2 : k[head_axis];
  return AttentionBackwardWorkspace({.heads = heads / groups,
                                     .queries = dy[time_axis],
                                     .keys = k[time_axis],
                                     .width = k[3],
                                     .value_width = dy[3]},
                                    dy[0] * groups, !attention.mode.nondeterministic);
}

}  // namespace

void DefineAttentionOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kAttention, {3, 5, Build});
  OpDefinition forward = {
      .inputs = 3,
      .infer = Infer,
      .sharding = Sharding,
      .gradient = Gradient,
      .flops = Flops(0, 2),
      .precisions = {{kBF16OnGpu}, {kBF16OnGpu, kF32}},
      .random = Field<&ops::Attention::random>,
      .math_mode = Field<&ops::Attention::mode>,
      .reads_step = [](const Op& op) { return op.As<ops::Attention>().dropout != 0; },
      .is_fused = [](const Op& op) { return op.As<ops::Attention>().time_major; }};
  OpDefinition backward = forward;
  backward.inputs = 6;
  backward.infer = InferBackward;
  backward.sharding = [](const Graph& graph, const Node& node) {
    return ShardingRule{Sharding(graph, node).factors, {{0}}};
  };
  backward.gradient = nullptr;
  backward.flops = Flops(1, 5);
  backward.gpu_workspace = BackwardWorkspace;
  backward.precisions = {{kBF16OnGpu, kBF16OnGpu, kBF16OnGpu, kBF16OnGpu, kBF16OnGpu, kF32},
                         {kBF16OnGpu}};
  table.Define(ops::kAttention, std::move(forward));
  table.Define(ops::kAttentionBackward, std::move(backward));
}

}  // namespace troupe
