#pragma once

#include <cuda_runtime_api.h>
#include <cudnn_graph.h>

#include <array>
#include <compare>
#include <cstdint>
#include <functional>

#include "base/status.h"
#include "runtime/kernels/attention_geometry.h"

namespace troupe::cuda {

// cuDNN's fused attention on BF16, by the first engine of its heuristics.
struct CudnnAttention {
  // The forward pass has the first five. The log-sum-exp is F32 and dense. The lengths are an I32
  // for each sample.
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
    kTensors
  };
  using Pointers = std::array<void*, kTensors>;  // Null for those that a problem does not have.

  // All that a plan depends on.
  struct Problem {
    using Strides = std::array<int64_t, 3>;  // In elements: of samples, heads and rows.

    static Problem For(const AttentionGeometry& geometry) {
      const auto strides = [](const HeadRows& rows) {
        return Strides{rows.sample_stride, rows.head_stride, rows.row_stride};
      };
      return {.batch = geometry.batch,
              .groups = geometry.groups,
              .heads_per_group = geometry.heads_per_group,
              .queries = geometry.queries,
              .keys = geometry.keys,
              .width = geometry.width,
              .value_width = geometry.value_width,
              .q_strides = strides(geometry.q_rows),
              .k_strides = strides(geometry.k_rows),
              .v_strides = strides(geometry.v_rows),
              .y_strides = strides(geometry.y_rows),
              .scale = geometry.scale,
              .causal = geometry.causal};
    }

    int64_t heads() const { return groups * heads_per_group; }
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
    bool causal = false;
    bool backward = false;
    bool deterministic = true;
    bool has_lengths = false;
    int64_t workspace_limit = 0;
  };

  // Fails with kResourceExhausted if that engine needs more workspace, and with kUnimplemented if
  // cuDNN has none for such tensors at all.
  static absl::StatusOr<CudnnAttention> Prepare(cudnnHandle_t handle, const Problem& problem);

  int64_t workspace_bytes = 0;
  // Every pointer is a multiple of 16 bytes.
  std::function<absl::Status(const Pointers&, void* workspace, cudaStream_t)> start;
};

}  // namespace troupe::cuda
