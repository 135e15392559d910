// How a shard of BF16 attention is put to cuDNN. The GPU's kernel and a plan's count of launches
// both go by this.
#pragma once

#include <cstdint>
#include <string_view>

#include "job/kinds/gpu_workspace.h"
#include "runtime/kernels/attention_geometry.h"

namespace troupe {

// The keys that one thread block of cuDNN's backward pass takes.
inline constexpr int64_t kCudnnKeyTile = 128;

struct CudnnForm {
  explicit CudnnForm(const KernelSpec& spec);

  // Of a slice of so many groups, which is some whole samples or some groups of one.
  int64_t SamplesOf(int64_t groups) const;
  int64_t StagedBytes(int64_t groups) const;
  // The most groups whose slice should fit, by the plan's own estimate. It is at least 1.
  int64_t GroupsWithin(int64_t workspace_bytes) const;

  AttentionGeometry geometry;
  bool backward = false;
  bool applies = false;       // It is in BF16, and not empty.
  std::string_view obstacle;  // Why cuDNN cannot take it even so, if it cannot.
  AttentionStaging staging;
  bool deterministic = true;
  bool has_lengths = false;
  bool stages = false;  // A kernel of Troupe's runs before each slice, and another after it.
  // The tiled kernels go over the queries that see no key, which here give the mean of the values.
  bool mends_blind = false;
};

}  // namespace troupe
