// Scaled dot-product attention. Samples and heads can be split; with grouped queries the heads
// split in whole groups, because a factor's axes are cut into equally many blocks.

#include <cmath>
#include <utility>

#include "job/gpu_workspace.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

constexpr size_t kFirstMask = 3;  // Among the inputs.

absl::Status CheckMasks(const Builder& builder, std::span<const ValueId> inputs,
                        const Attributes& attributes) {
  const bool key_mask = attributes.Flag("key_mask");
  const bool segment_ids = attributes.Flag("segment_ids");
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
                              Attributes attributes) {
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
  TROUPE_RETURN_IF_ERROR(CheckMasks(builder, inputs, attributes));

  const double scale = attributes.Real("scale", 1 / std::sqrt(static_cast<double>(q[3])));
  if (!std::isfinite(scale)) return Refusal("scale must be finite, not ", scale);
  attributes.Set("scale", scale);
  TROUPE_RETURN_IF_ERROR(RequireRate("dropout", attributes.Real("dropout")));
  if (!builder.context().training) attributes.Set("dropout", 0.0);
  attributes.Set("key", builder.RandomKey());
  return builder.Emit("attention", {inputs.begin(), inputs.end()},
                      {{builder.type(inputs[0]).dtype, {q[0], q[1], q[2], v[3]}},
                       {DType::kF32, {q[0], q[1], q[2]}}},
                      std::move(attributes));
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
  for (const ValueId mask : std::span(back.forward().inputs).subspan(kFirstMask)) {
    inputs.push_back(mask);
  }
  const ValueId first = back.Emit("attention_backward", std::move(inputs),
                                  {back.type(q), back.type(k), back.type(v)}, back.attributes());
  for (int input = 0; input < 3; ++input) back.Give(input, first + input);
}

// Each of `products` multiplies a [queries, keys] matrix into or out of the width.
auto Flops(int first_input, int products) {
  return [=](const Attributes& attributes, std::span<const Shape> shapes) {
    Shape q = shapes[first_input];
    if (attributes.Has("packed_heads")) q[2] = attributes.Integer("packed_heads");
    const int64_t keys = shapes[first_input + 1][attributes.Flag("time_major") ? 1 : 2];
    return (attributes.Flag("causal") ? 1.0 : 2.0) * products *
           static_cast<double>(ElementCount(q)) * static_cast<double>(keys);
  };
}

int64_t BackwardWorkspace(const Attributes& attributes, std::span<const TensorType> operands) {
  const bool tiled = operands[0].dtype != DType::kBF16 || attributes.Real("dropout") > 0 ||
                     attributes.Flag("key_mask") || attributes.Flag("segment_ids");
  if (tiled || ElementCount(operands[0].shape) == 0) return 0;
  const int head_axis = attributes.Flag("time_major") ? 2 : 1;
  const int time_axis = 3 - head_axis;
  const Shape& dy = operands[0].shape;
  const Shape& k = operands[2].shape;
  const int64_t heads = dy[head_axis];
  const int64_t groups = attributes.Has("packed_heads") ? (k[head_axis] - heads) / 2 : k[head_axis];
  return AttentionBackwardWorkspace({.heads = heads / groups,
                                     .queries = dy[time_axis],
                                     .keys = k[time_axis],
                                     .width = k[3],
                                     .value_width = dy[3]},
                                    dy[0] * groups, !attributes.Flag("nondeterministic"));
}

}  // namespace

std::vector<OpDefinition> AttentionOps() {
  return {
      {.name = "attention",
       .least_inputs = 3,
       .most_inputs = 5,
       .build = Build,
       .sharding = Sharding,
       .gradient = Gradient,
       .flops = Flops(0, 2),
       .widths = "g>gw"},
      {.name = "attention_backward",
       .sharding =
           [](const Graph& graph, const Node& node) {
             return ShardingRule{Sharding(graph, node).factors, {{0}}};
           },
       .flops = Flops(1, 5),
       .gpu_workspace = BackwardWorkspace,
       .widths = "gggggw>g"},
  };
}

}  // namespace troupe
