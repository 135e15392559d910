// How much workspace cuDNN's fast engines need. A plan is made with no GPU at hand, so these are
// upper bounds; tests/runtime/cudnn holds them against the real library's answers for an H100.
#pragma once

#include <cstdint>

#include "job/kinds/layers.h"

namespace troupe {

// One key-value head of one sample, with the query heads that share it. Slices are made of these.
struct AttentionGroup {
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t width = 0;
  int64_t value_width = 0;
};

// For `groups` such groups in BF16. The forward pass needs next to nothing.
inline constexpr int64_t kAttentionForwardWorkspace = 1 << 20;
int64_t AttentionBackwardWorkspace(const AttentionGroup& group, int64_t groups, bool deterministic);

// cuDNN's attention knows a band of keys and their number. For all else it takes dense BF16
// tensors, which Troupe's kernels write into the workspace.
struct AttentionStaging {
  // `bias_shape` is that of the op's own, if it has one. `shifted`: query i of the shard may not
  // lie at key i.
  static AttentionStaging For(const ops::Attention& attention, const Shape& bias_shape,
                              bool shifted);

  // Of so many samples, with so many heads each.
  int64_t Bytes(int64_t samples, int64_t heads, int64_t queries, int64_t keys) const;

  // One bias stands for the op's own, its key mask and its segments.
  bool bias = false;
  bool bias_has_samples = false;  // Otherwise it is broadcast along that axis.
  bool bias_has_heads = false;
  bool bias_has_queries = false;
  bool bias_has_window = false;
  bool dropout = false;
  bool dscores = false;
};

// The rows of those tensors are padded to a multiple of this.
inline constexpr int64_t kStagedKeys = 8;

// Tensor cores read channels last, in multiples of this. cuDNN copies any other tensor into its
// workspace in that form.
inline constexpr int64_t kTensorCoreChannels = 8;

// For a convolution whose three tensors take `padded_bytes` in that form, and are not in it.
int64_t ConvertingConvolutionWorkspace(double padded_bytes);

}  // namespace troupe
