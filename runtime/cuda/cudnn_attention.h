#pragma once

#include <cuda_runtime_api.h>
#include <cudnn_graph.h>

#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <optional>

#include "base/status.h"
#include "job/kinds/gpu_workspace.h"

namespace troupe::cuda {

// cuDNN's fused attention on BF16, by the first engine of its heuristics.
struct CudnnAttention {
  // The forward pass has the first five. The log-sum-exp is F32 and dense. The lengths are an I32
  // for each sample. The last three are BF16 [batch, heads, queries, keys], and
  // the bias may be broadcast. The dropout mask is 1 where it keeps.
  enum Tensor : uint8_t {
    kQ,
    kK,
    kV,
    kY,
    kLogSumExp,
    kDy,
    kDq,
    kDk,
    kDv,
    kQueryLengths,
    kKeyLengths,
    kBias,
    kDropoutMask,
    kDbias,
    kTensors
  };
  using Pointers = std::array<void*, kTensors>;  // Null for those that a problem does not have.

  // All that a plan depends on.
  struct Problem {
    using Strides = std::array<int64_t, 3>;  // In elements: of samples, heads and rows.

    int64_t heads() const { return groups * heads_per_group; }
    // The stride of a row of scores. cuDNN takes no padding in the bias's gradient.
    int64_t RowOf(Tensor tensor) const {
      return tensor == kDbias ? keys : RoundUp(keys, kStagedKeys);
    }
    std::partial_ordering operator<=>(const Problem&) const = default;

    int64_t batch = 0;
    int64_t groups = 0;
    int64_t heads_per_group = 0;
    int64_t queries = 0;
    int64_t keys = 0;
    int64_t width = 0;
    int64_t value_width = 0;
    // Each also serves that tensor's gradient.
    Strides q_strides = {};
    Strides k_strides = {};
    Strides v_strides = {};
    Strides y_strides = {};
    float scale = 1;
    // Query i sees the keys after `i - left_bound`, up to `i + right_bound`.
    std::optional<int> left_bound;
    std::optional<int> right_bound;
    bool backward = false;
    bool deterministic = true;
    bool has_lengths = false;
    int64_t workspace_limit = 0;
    std::optional<std::array<int64_t, 3>> bias;  // Its samples, heads and queries.
    bool has_dbias = false;
    std::optional<float> kept_scale;  // Of its dropout.
  };

  // Fails with kResourceExhausted if that engine needs more workspace, and with kUnimplemented if
  // cuDNN has none for such tensors at all.
  static absl::StatusOr<CudnnAttention> Prepare(cudnnHandle_t handle, const Problem& problem);

  int64_t workspace_bytes = 0;
  // Every pointer is a multiple of 16 bytes.
  std::function<absl::Status(const Pointers&, void* workspace, cudaStream_t)> start;
};

}  // namespace troupe::cuda
