// The kernels around cuDNN's attention, which put Troupe's masks into the forms that it takes, and
// its results back into Troupe's.
#pragma once

#include <cstdint>

#include "job/kinds/gpu_workspace.h"
#include "runtime/cuda/launch.h"
#include "runtime/kernels/attention_geometry.h"
#include "runtime/kernels/float_pointer.h"

namespace troupe::cuda {

// One slice of one launch. A pointer is null for what it does not have.
struct StagedSlice : AttentionGeometry {
  AttentionStaging staging;
  bool backward = false;
  int64_t first_head = 0;  // Counted through batch and heads.
  int64_t samples = 0;
  int64_t sample_heads = 0;

  // The launch's whole operands.
  const StepCounters* counters = nullptr;
  const bool* kept_keys = nullptr;
  const void* segments = nullptr;
  const float* own_bias = nullptr;
  const float* sink_scores = nullptr;
  float* log_sum_exp = nullptr;
  FloatPointer y;
  FloatPointer dk;
  FloatPointer dv;
  float* score_gradients = nullptr;

  // In the workspace, for this slice alone. The first three are BF16, with padded rows.
  FloatPointer staged_bias;
  FloatPointer dropout_mask;
  FloatPointer staged_score_gradients;
  float* staged_log_sum_exp = nullptr;
  int32_t* query_lengths = nullptr;
  int32_t* key_lengths = nullptr;

  constexpr int64_t padded_keys() const { return RoundUp(keys, kStagedKeys); }
  constexpr int64_t rows() const { return samples * sample_heads * queries; }
  constexpr int64_t bias_heads() const { return staging.bias_has_heads ? sample_heads : 1; }
  constexpr int64_t bias_queries() const { return staging.bias_has_queries ? queries : 1; }
  constexpr int64_t staged_bias_rows() const {
    return staging.bias ? (staging.bias_has_samples ? samples : 1) * bias_heads() * bias_queries()
                        : 0;
  }
};

class AttentionStager {
 public:
  AttentionStager();

  absl::Status Before(Stream& stream, const StagedSlice& slice) const;
  absl::Status After(Stream& stream, const StagedSlice& slice) const;

 private:
  GpuFunction<StagedSlice> before_;
  GpuFunction<StagedSlice> after_;
};

}  // namespace troupe::cuda
