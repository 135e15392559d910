#pragma once

#include <cstdint>

#include "runtime/device/kernel.h"
#include "runtime/device/random.h"
#include "runtime/kernels/strided_loop.h"

namespace troupe {

// Which elements of a shard dropout keeps. Plain data, so that a GPU kernel can take it by value.
struct DropoutMask {
  uint64_t key = 0;
  uint32_t threshold = 0;  // 0 keeps everything.
  float kept_scale = 1;    // 1 / (1 - rate).
  // The shard's place in the tensor of the whole step.
  StridedLoop<1> loop;
  int64_t origin = 0;
  int64_t micro_batch_stride = 0;

  // The position in the whole step's tensor of the shard's element `index`. Positions along the
  // shard's last axis are consecutive.
  TROUPE_HOST_DEVICE int64_t LogicalIndex(int64_t index, int64_t micro_batch) const {
    return origin + micro_batch * micro_batch_stride + loop.At(index).of[0];
  }

  TROUPE_HOST_DEVICE bool Keeps(int64_t logical_index, int64_t step) const {
    return Philox(key, logical_index / 4, step).word[logical_index % 4] >= threshold;
  }
};

DropoutMask PlanDropoutMask(const Operand& shard, double rate, const ops::Random& random);

}  // namespace troupe
