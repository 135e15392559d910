// How much workspace cuDNN's fast engines need. A plan is made with no GPU at hand, so these are
// upper bounds; tests/runtime/cudnn holds them against the real library's answers for an H100.
#pragma once

#include <cstdint>

namespace troupe {

// One key-value head of one sample, with the query heads that share it. Slices are made of these.
struct AttentionGroup {
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t width = 0;
  int64_t value_width = 0;
};

// For the backward pass of `groups` such groups in BF16. The forward pass needs next to nothing.
int64_t AttentionBackwardWorkspace(const AttentionGroup& group, int64_t groups, bool deterministic);

// Tensor cores read channels last, in multiples of this. cuDNN copies any other tensor into its
// workspace in that form.
inline constexpr int64_t kTensorCoreChannels = 8;

// For a convolution whose three tensors take `padded_bytes` in that form, and are not in it.
int64_t ConvertingConvolutionWorkspace(double padded_bytes);

}  // namespace troupe
