#pragma once

#include <cuda_runtime_api.h>
#include <cudnn_graph.h>

#include <array>
#include <cstdint>
#include <functional>

#include "base/status.h"
#include "runtime/kernels/attention_geometry.h"

namespace troupe::cuda {

// cuDNN's fused attention on BF16, by the first engine of its heuristics that fits the workspace.
struct CudnnAttention {
  // The forward pass has the first five. The log-sum-exp is F32 and dense.
  enum Tensor : uint8_t { kQ, kK, kV, kY, kLogSumExp, kDy, kDq, kDk, kDv, kTensors };
  using Pointers = std::array<void*, kTensors>;

  struct Settings {
    bool backward = false;
    bool deterministic = true;
    int64_t workspace_limit = 0;
  };

  // Uses the geometry's sizes and strides, but not its offsets, masks or dropout. Not found, if no
  // engine fits; unimplemented, if cuDNN has none for such tensors at all.
  static absl::StatusOr<CudnnAttention> Prepare(cudnnHandle_t handle,
                                                const AttentionGeometry& geometry,
                                                const Settings& settings);

  int64_t workspace_bytes = 0;
  // Every pointer is a multiple of 16 bytes.
  std::function<absl::Status(const Pointers&, void* workspace, cudaStream_t)> start;
};

}  // namespace troupe::cuda
