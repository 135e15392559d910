#include "runtime/kernels/cudnn_form.h"

#include <algorithm>

namespace troupe {

CudnnForm::CudnnForm(const KernelSpec& spec)
    : geometry(PlanAttention(spec)), backward(spec.op.Is(ops::kAttentionBackward)) {
  const auto& attention = spec.op.As<ops::Attention>();
  applies = spec.inputs[0].dtype == DType::kBF16 &&
            std::min({geometry.batch, geometry.heads, geometry.queries, geometry.keys,
                      geometry.width, geometry.value_width}) > 0;
  if (attention.soft_cap) obstacle = "it has a soft cap";
  if ((geometry.width | geometry.value_width) % 8 != 0) obstacle = "its width is no multiple of 8";
  staging = AttentionStaging::For(
      attention, attention.bias ? spec.inputs[attention.bias.index].shape : Shape(),
      geometry.queries != geometry.keys || geometry.first_query != 0);
  deterministic = !attention.mode.nondeterministic || staging.dscores;
  // Up to cuDNN 9.15.0 the backward pass needs lengths for a last tile that is not full. Given
  // none, the frontend copies its own from a temporary on the host, which a CUDA graph would read
  // after it is freed.
  has_lengths = attention.key_mask || (backward && geometry.keys % kCudnnKeyTile != 0);
  // A slice's log-sum-exp must start at a multiple of 16 bytes.
  stages = staging.bias || staging.dropout || attention.sinks || has_lengths ||
           geometry.queries % 4 != 0;
  mends_blind = geometry.blind_mean && staging.bias;
}

int64_t CudnnForm::SamplesOf(int64_t groups) const {
  return std::max<int64_t>(1, groups / geometry.groups);
}

int64_t CudnnForm::StagedBytes(int64_t groups) const {
  if (!stages) return 0;
  return staging.Bytes(SamplesOf(groups),
                       std::min(groups, geometry.groups) * geometry.heads_per_group,
                       geometry.queries, geometry.keys);
}

int64_t CudnnForm::GroupsWithin(int64_t workspace_bytes) const {
  const AttentionGroup group = {geometry.heads_per_group, geometry.queries, geometry.keys,
                                geometry.width, geometry.value_width};
  int64_t groups = geometry.batch * geometry.groups;
  for (; groups > 1; --groups) {
    const int64_t own = backward ? AttentionBackwardWorkspace(group, groups, deterministic)
                                 : kAttentionForwardWorkspace;
    if (StagedBytes(groups) + own <= workspace_bytes) break;
  }
  return groups;
}

}  // namespace troupe
