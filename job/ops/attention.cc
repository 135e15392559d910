// Scaled dot-product attention. Samples and heads can be split; with grouped queries the heads
// split in whole groups, because a factor's axes are cut into equally many blocks. Queries can
// be split too, and every rank then reads all keys and values.

#include <algorithm>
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

bool IsBias(const TensorType& bias, const Shape& scores) {
  return IsFloat(bias.dtype) && bias.shape.size() == scores.size() &&
         BroadcastShapes(bias.shape, scores) == scores;
}

// Notes where the optional inputs are, and checks them.
absl::Status NameOptionalInputs(const Builder& builder, std::span<const ValueId> inputs,
                                const proto::Attention& written, ops::Attention& attention) {
  int next = kFirstMask;
  if (written.key_mask()) attention.key_mask = {next++};
  if (written.segment_ids()) attention.segment_ids = {next++};
  if (written.bias()) attention.bias = {next++};
  if (written.sinks()) attention.sinks = {next++};
  if (std::ssize(inputs) != next) {
    return Refusal("takes q, k, v", attention.key_mask ? ", a key mask" : "",
                   attention.segment_ids ? ", segment ids" : "", attention.bias ? ", a bias" : "",
                   attention.sinks ? ", sinks" : "", ", but has ", inputs.size(),
                   " inputs; key_mask, segment_ids, bias and sinks say which follow v");
  }
  const Shape& q = builder.shape(inputs[0]);
  const Shape& k = builder.shape(inputs[1]);
  if (attention.key_mask) TROUPE_RETURN_IF_ERROR(RequireBool(builder, inputs[kFirstMask]));
  if (attention.segment_ids) {
    TROUPE_RETURN_IF_ERROR(RequireInteger(builder, inputs[attention.segment_ids.index]));
    if (q[2] != k[2]) {
      return Refusal("segment ids need as many queries as keys, not ", q[2], " and ", k[2]);
    }
  }
  for (const ops::OptionalInput mask : {attention.key_mask, attention.segment_ids}) {
    if (const Shape wanted = {k[0], k[2]}; mask && builder.shape(inputs[mask.index]) != wanted) {
      return Refusal(Describe(builder, inputs[mask.index]), " must be [batch, keys], which is ",
                     ToString(wanted));
    }
  }
  if (const Shape scores = {q[0], q[1], q[2], k[2]};
      attention.bias && !IsBias(builder.type(inputs[attention.bias.index]), scores)) {
    return Refusal("the bias ", Describe(builder, inputs[attention.bias.index]), " must be F32 ",
                   ToString(scores), ", or have 1 for some of those sizes");
  }
  if (attention.sinks && !IsFloats(builder.type(inputs.back()), {q[1]}))
    return Refusal("the sinks ", Describe(builder, inputs.back()), " must be F32 [", q[1], "]");
  return absl::OkStatus();
}

// A window that hides no key is left out, so that it costs no fast path.
absl::Status CopyScoreSettings(const proto::Attention& written, int64_t queries, int64_t keys,
                               ops::Attention& attention) {
  if (written.window_left() < 0 || written.window_right() < 0)
    return Refusal("window_left and window_right must be 0 or more");
  if (written.has_window_left() && written.window_left() < queries - 1)
    attention.window_left = written.window_left();
  if (written.has_window_right() && written.window_right() < keys - 1 && !attention.causal)
    attention.window_right = written.window_right();
  if (written.soft_cap() != 0) {
    if (written.soft_cap() < 0 || !std::isnormal(static_cast<float>(written.soft_cap())))
      return Refusal("soft_cap must be above 0 and finite, not ", written.soft_cap());
    attention.soft_cap = written.soft_cap();
  }
  // With a sink no query is blind.
  if (written.blind() != proto::Attention::ZEROS && !written.sinks()) {
    attention.blind =
        written.blind() == proto::Attention::FILLED ? ops::Blind::kFilled : ops::Blind::kAdded;
  }
  return absl::OkStatus();
}

absl::StatusOr<ValueId> BuildAttention(Builder& builder, std::span<const ValueId> inputs,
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
  ops::Attention attention = {
      .causal = written.causal(),
      .scale = written.has_scale() ? written.scale() : 1 / std::sqrt(static_cast<double>(q[3])),
      .dropout = builder.context().training ? written.dropout() : 0,
      .random = builder.Random()};
  if (!std::isfinite(attention.scale))
    return Refusal("scale must be finite, not ", attention.scale);
  TROUPE_RETURN_IF_ERROR(RequireRate("dropout", written.dropout()));
  TROUPE_RETURN_IF_ERROR(NameOptionalInputs(builder, inputs, written, attention));
  TROUPE_RETURN_IF_ERROR(CopyScoreSettings(written, q[2], k[2], attention));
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
  if (attention.bias && !IsBias(inputs[attention.bias.index], {y[0], y[heads], y[time], k[time]}))
    return std::nullopt;
  if (attention.sinks && !IsFloats(inputs[attention.sinks.index], {y[heads]})) return std::nullopt;
  y[3] = v[3];
  return OutputTypes{{inputs[first].dtype, y}, {DType::kF32, {y[0], y[heads], y[time]}}};
}

Inferred InferAttention(const Op& op, const InputTypes& inputs) {
  return InferFrom(0, op.As<ops::Attention>(), inputs);
}

Inferred InferAttentionBackward(const Op& op, const InputTypes& inputs) {
  const auto& attention = op.As<ops::Attention>();
  const Inferred forward = InferFrom(1, attention, inputs);
  if (!forward || !SameType(inputs[0], (*forward)[0]) || !SameType(inputs[4], (*forward)[0]) ||
      !SameType(inputs[5], (*forward)[1])) {
    return std::nullopt;
  }
  if (attention.packed_heads) return One(inputs[1]);
  OutputTypes gradients = {inputs[1], inputs[2], inputs[3]};
  if (attention.dscores) {
    gradients.push_back((*forward)[1]);
    gradients.back().shape.push_back(inputs.shape(2)[attention.time_major ? 1 : 2]);
  }
  return gradients;
}

ShardingRule AttentionSharding(const Graph& graph, const Node& node) {
  const auto& attention = node.op.As<ops::Attention>();
  const bool backward = node.Is(ops::kAttentionBackward);
  std::vector<std::string> labels;
  for (const Shape* shape : graph.ShapesOf(node).shapes) {
    const bool is_mask = shape->size() == 2;
    labels.push_back(is_mask ? "b_" : std::string("bhq_").substr(0, shape->size()));
  }
  for (const size_t key_or_value : {1, 2}) {
    labels[key_or_value + (backward ? 1 : 0)] = "bh__";
    if (backward) labels[node.inputs.size() + key_or_value] = "bh__";
  }
  if (attention.sinks) labels[attention.sinks.index] = "h";
  for (int axis = 0; attention.bias && axis < 3; ++axis) {
    const int64_t size = graph.shape(node.inputs[attention.bias.index])[axis];
    if (size != graph.shape(node.inputs[0])[axis]) labels[attention.bias.index][axis] = '_';
  }
  ShardingRule rule = {FactorsOf(labels)};
  rule.factors.back().only_on_request = true;
  return rule;
}

// A sink takes the share `exp(sink - log-sum-exp)` from the keys, and gives nothing back.
ValueId SinkGradient(Backward& back, ValueId sinks) {
  const ValueId log_sum_exp = back.output(1);
  const Shape rows = back.shape(log_sum_exp);
  const ValueId share = back.Emit(
      ops::kExp, {back.Emit(ops::kSub, {back.Reshape(sinks, {rows[1], 1}), log_sum_exp})});
  const ValueId products = back.Emit(ops::kMul, {back.output_gradient(), back.output(0)});
  const ValueId terms = back.Emit(ops::kMul, {share, back.Reshape(back.Sum(products, {3}), rows)});
  return back.Reshape(back.Scale(back.Sum(terms, {0, 2}), -1), {rows[1]});
}

void AttentionGradient(Backward& back) {
  const ValueId q = back.input(0);
  const ValueId k = back.input(1);
  const ValueId v = back.input(2);
  ValueIds inputs = {back.output_gradient(), q, k, v, back.output(0), back.output(1)};
  ops::Attention attention = back.attributes<ops::Attention>();
  const ops::OptionalInput bias = attention.bias;
  const ops::OptionalInput sinks = std::exchange(attention.sinks, {});
  for (ops::OptionalInput* read : {&attention.key_mask, &attention.segment_ids, &attention.bias}) {
    if (!*read) continue;
    inputs.push_back(back.input(read->index));
    read->index = static_cast<int>(inputs.size()) - 1;
  }
  if (bias && back.Wants(bias.index)) attention.dscores = {3};
  const ValueId first = back.Emit(ops::kAttentionBackward(attention), std::move(inputs));
  for (int input = 0; input < 3; ++input) back.Give(input, first + input);
  if (attention.dscores) {
    back.Give(bias.index,
              back.SumTo(first + attention.dscores.index, back.shape(back.input(bias.index))));
  }
  if (sinks && back.Wants(sinks.index))
    back.Give(sinks.index, SinkGradient(back, back.input(sinks.index)));
}

// Each of `products` multiplies a [queries, keys] matrix into or out of the width.
auto AttentionFlops(int first_input, int products) {
  return [=](const Op& op, std::span<const Shape> shapes) {
    const auto& attention = op.As<ops::Attention>();
    Shape q = shapes[first_input];
    if (attention.packed_heads) q[2] = *attention.packed_heads;
    const int64_t keys = shapes[first_input + 1][attention.time_major ? 1 : 2];
    double seen = static_cast<double>(keys) / (attention.causal ? 2 : 1);
    if (attention.window_left && (attention.causal || attention.window_right)) {
      const int64_t right = attention.causal ? 0 : attention.window_right.value_or(0);
      seen = std::min(seen,
                      static_cast<double>(*attention.window_left) + static_cast<double>(right) + 1);
    }
    return 2.0 * products * static_cast<double>(ElementCount(q)) * seen;
  };
}

int64_t AttentionWorkspace(const Op& op, std::span<const TensorType> operands, DeviceKind device) {
  const auto& attention = op.As<ops::Attention>();
  if (device != DeviceKind::kCuda || operands[0].dtype != DType::kBF16 || attention.soft_cap ||
      ElementCount(operands[0].shape) == 0) {
    return 0;
  }
  const bool backward = op.Is(ops::kAttentionBackward);
  const int head_axis = attention.time_major ? 2 : 1;
  const int time_axis = 3 - head_axis;
  const Shape& y = backward ? operands[0].shape : operands[operands.size() - 2].shape;
  const Shape& k = operands[backward ? 2 : 1].shape;
  const int64_t heads = y[head_axis];
  const int64_t groups = attention.packed_heads ? (k[head_axis] - heads) / 2 : k[head_axis];
  const AttentionGroup group = {heads / groups, y[time_axis], k[time_axis], k[3], y[3]};
  const AttentionStaging staging = AttentionStaging::For(
      attention, attention.bias ? operands[attention.bias.index].shape : Shape(),
      group.queries != group.keys);
  const bool deterministic = !attention.mode.nondeterministic || staging.dscores;
  return staging.Bytes(y[0], heads, group.queries, group.keys) +
         (backward ? AttentionBackwardWorkspace(group, y[0] * groups, deterministic)
                   : kAttentionForwardWorkspace);
}

}  // namespace

void DefineAttentionOps(OpTable& table) {
  using enum Precision;
  table.Define(proto::Op::kAttention, {3, 7, BuildAttention});
  OpDefinition forward = {
      .inputs = 3,
      .infer = InferAttention,
      .sharding = AttentionSharding,
      .gradient = AttentionGradient,
      .flops = AttentionFlops(0, 2),
      .workspace = AttentionWorkspace,
      .precisions = {{kBF16OnGpu, kBF16OnGpu, kBF16OnGpu, kF32}, {kBF16OnGpu, kF32}},
      .random = Field<&ops::Attention::random>,
      .math_mode = Field<&ops::Attention::mode>,
      .reads_step = [](const Op& op) { return op.As<ops::Attention>().dropout != 0; },
      .is_fused = [](const Op& op) { return op.As<ops::Attention>().time_major; }};
  OpDefinition backward = forward;
  backward.inputs = 6;
  backward.infer = InferAttentionBackward;
  backward.sharding = [](const Graph& graph, const Node& node) {
    return ShardingRule{AttentionSharding(graph, node).factors, {{0}}};
  };
  backward.gradient = nullptr;
  backward.flops = AttentionFlops(1, 5);
  backward.precisions = {{kBF16OnGpu, kBF16OnGpu, kBF16OnGpu, kBF16OnGpu, kBF16OnGpu, kF32},
                         {kBF16OnGpu, kBF16OnGpu, kBF16OnGpu, kF32}};
  table.Define(ops::kAttention, std::move(forward));
  table.Define(ops::kAttentionBackward, std::move(backward));
}

}  // namespace troupe
