#include "runtime/kernels/attention_geometry.h"

namespace troupe {

AttentionGeometry PlanAttention(const KernelSpec& spec) {
  const size_t first = spec.kind == "attention_backward" ? 1 : 0;
  const Operand& q = spec.inputs[first];
  const Operand& k = spec.inputs[first + 1];
  const Operand& v = spec.inputs[first + 2];
  Operand scores = q;
  scores.shape[3] = k.shape[2];
  scores.start[3] = k.start[2];
  scores.logical_shape[3] = k.logical_shape[2];
  const bool segmented = spec.attributes.Flag("segment_ids");
  const int last = static_cast<int>(spec.inputs.size()) - 1;
  return {
      .batch = q.shape[0],
      .heads = q.shape[1],
      .groups = k.shape[1],
      .heads_per_group = k.shape[1] == 0 ? 0 : q.shape[1] / k.shape[1],
      .queries = q.shape[2],
      .keys = k.shape[2],
      .width = q.shape[3],
      .value_width = v.shape[3],
      .first_query = q.start[2],
      .causal = spec.attributes.Flag("causal"),
      .scale = static_cast<float>(spec.attributes.Real("scale")),
      .dropout = PlanDropoutMask(scores, spec.attributes.Real("dropout"), spec.attributes),
      .key_mask_input = spec.attributes.Flag("key_mask") ? last - (segmented ? 1 : 0) : -1,
      .segment_ids_input = segmented ? last : -1,
      .segment_dtype = segmented ? spec.inputs.back().dtype : DType::kI32,
  };
}

OperandTypes AttentionTypes(size_t floats) {
  OperandTypes types = {.inputs = std::vector(floats, kFloats)};
  types.inputs.push_back(Only(DType::kBool) | kIntegers);
  return types;
}

}  // namespace troupe
