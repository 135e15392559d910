#pragma once

#include <cmath>
#include <cstdint>

#include "job/kinds/reductions.h"
#include "runtime/device/kernel.h"
#include "runtime/device/random.h"
#include "runtime/kernels/dropout_mask.h"
#include "runtime/kernels/reduction.h"

namespace troupe {

// The sizes and settings of one shard of `sample`. Plain data, for GPU kernels too.
struct Sampler {
  int64_t rows = 0;
  int64_t classes = 0;
  int64_t top_k = 0;  // 0 when every class may be drawn, and otherwise below `classes`.
  float temperature = 1;
  DropoutMask draws;  // Only its key and its logical indices matter.

  // The class with the highest score is a draw from the softmax (the Gumbel-max trick). `index`
  // comes from `draws.LogicalIndex`.
  TROUPE_HOST_DEVICE float Score(float logit, int64_t index, int64_t step) const {
    const uint32_t word = Philox(draws.key, index / 4, step).word[index % 4];
    const float uniform = (static_cast<float>(word >> 9U) + 0.5F) * 0x1p-23F;
    return logit / temperature - logf(-logf(uniform));
  }
};

inline Sampler PlanSampler(const KernelSpec& spec) {
  const AxisSplit split = SplitAtLastAxis(spec.inputs[0].shape);
  const auto [temperature, top_k, random] = spec.op.As<ops::Sample>();
  return {
      .rows = split.outer,
      .classes = split.size,
      .top_k = top_k < split.size ? top_k : 0,
      .temperature = static_cast<float>(temperature),
      .draws = PlanDropoutMask(spec.inputs[0], 0, random),
  };
}

}  // namespace troupe
