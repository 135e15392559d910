#include "runtime/kernels/attention_geometry.h"

#include <utility>

#include "job/kinds/layers.h"

namespace troupe {
namespace {

// An input as [batch, heads, time, width], and where those rows lie in it.
struct Heads {
  Operand operand;
  HeadRows rows;

  Heads(Operand stored, bool time_major) : operand(std::move(stored)) {
    const Shape strides = RowMajorStrides(operand.shape);
    if (time_major) {
      for (Shape* axes : {&operand.shape, &operand.start, &operand.logical_shape}) {
        std::swap((*axes)[1], (*axes)[2]);
      }
    }
    rows = {operand.shape[1], 0, strides[0], strides[time_major ? 2 : 1],
            strides[time_major ? 1 : 2]};
  }

  void Keep(int64_t first, int64_t count) {
    operand.shape[1] = operand.logical_shape[1] = rows.heads = count;
    rows.offset = first * rows.head_stride;
  }
};

}  // namespace

AttentionGeometry PlanAttention(const KernelSpec& spec) {
  const auto& attention = spec.op.As<ops::Attention>();
  const bool backward = spec.op.Is(ops::kAttentionBackward);
  const bool time_major = attention.time_major;
  const size_t first = backward ? 1 : 0;
  Heads q(spec.inputs[first], time_major);
  Heads k(spec.inputs[first + 1], time_major);
  Heads v(spec.inputs[first + 2], time_major);
  const Heads y(backward ? spec.inputs[0] : spec.outputs[0], time_major);
  const bool packed = attention.packed_heads.has_value();
  if (packed) {
    const int64_t heads = *attention.packed_heads;
    const int64_t groups = (q.rows.heads - heads) / 2;
    q.Keep(0, heads);
    k.Keep(heads, groups);
    v.Keep(heads + groups, groups);
  }
  Operand scores = q.operand;
  scores.shape[3] = k.operand.shape[2];
  scores.start[3] = k.operand.start[2];
  scores.logical_shape[3] = k.operand.logical_shape[2];
  const int64_t everything = scores.logical_shape[2] + scores.logical_shape[3];
  Shape bias_strides(4);
  if (attention.bias) {
    const Shape& shape = spec.inputs[attention.bias.index].shape;
    bias_strides = RowMajorStrides(shape);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) bias_strides[axis] = 0;
    }
  }

  return {
      .batch = scores.shape[0],
      .heads = q.rows.heads,
      .groups = k.rows.heads,
      .heads_per_group = k.rows.heads == 0 ? 0 : q.rows.heads / k.rows.heads,
      .queries = scores.shape[2],
      .keys = scores.shape[3],
      .width = q.operand.shape[3],
      .value_width = v.operand.shape[3],
      .first_query = scores.start[2],
      .q_rows = q.rows,
      .k_rows = k.rows,
      .v_rows = v.rows,
      .y_rows = y.rows,
      .packed = packed,
      .left = attention.window_left.value_or(everything),
      .right = attention.causal ? 0 : attention.window_right.value_or(everything),
      .scale = static_cast<float>(attention.scale),
      .soft_cap = static_cast<float>(attention.soft_cap.value_or(0)),
      .blind_mean = attention.blind.has_value(),
      .blind_gradient = attention.blind == ops::Blind::kAdded,
      .bias = attention.bias,
      .bias_rows = {q.rows.heads, 0, bias_strides[0], bias_strides[1], bias_strides[2]},
      .bias_key_stride = bias_strides[3],
      .sinks = attention.sinks,
      .dscores = attention.dscores,
      .dropout = PlanDropoutMask(scores, attention.dropout, attention.random),
      .key_mask = attention.key_mask,
      .segment_ids = attention.segment_ids,
      .segment_dtype =
          attention.segment_ids ? spec.inputs[attention.segment_ids.index].dtype : DType::kI32,
  };
}

void AddAttentionKinds(KernelTable& table, DTypeSet dtypes, const KernelTable::Factory& forward,
                       const KernelTable::Factory& backward) {
  constexpr DTypeSet kOptional = Only(DType::kBool) | kNumbers;
  table.Add(ops::kAttention, {{dtypes, dtypes, dtypes, kOptional}, {dtypes, kFloats}}, forward);
  table.Add(ops::kAttentionBackward,
            {{dtypes, dtypes, dtypes, dtypes, dtypes, kFloats, kOptional},
             {dtypes, dtypes, dtypes, kFloats}},
            backward);
}

}  // namespace troupe
