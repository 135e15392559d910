#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/device/kernel.h"
#include "runtime/device/random.h"

namespace troupe {

// The sizes and settings of one shard of `rotary`. Plain data, for GPU kernels too.
struct RotaryGeometry {
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t time = 0;
  int64_t pairs = 0;                  // Half the width.
  int64_t position_batch_stride = 0;  // 0 when the samples share their positions.
  double base = 0;
  bool interleaved = false;
  bool inverse = false;

  // Radians for each position. In double, because a float angle of 10,000 is off by 0.0005.
  TROUPE_HOST_DEVICE double Frequency(int64_t pair) const {
    const double frequency = pow(base, -static_cast<double>(pair) / static_cast<double>(pairs));
    return inverse ? -frequency : frequency;
  }

  // Where a pair's two elements lie in their row.
  TROUPE_HOST_DEVICE int64_t First(int64_t pair) const { return interleaved ? 2 * pair : pair; }
  TROUPE_HOST_DEVICE int64_t Second(int64_t pair) const {
    return interleaved ? 2 * pair + 1 : pair + pairs;
  }
};

inline RotaryGeometry PlanRotary(const KernelSpec& spec) {
  const Shape& x = spec.inputs[0].shape;
  const Shape& positions = spec.inputs[1].shape;
  return {
      .batch = x[0],
      .heads = x[1],
      .time = x[2],
      .pairs = x[3] / 2,
      .position_batch_stride = positions.size() == 2 && positions[0] != 1 ? x[2] : 0,
      .base = spec.attributes.Real("base"),
      .interleaved = spec.attributes.Flag("interleaved"),
      .inverse = spec.attributes.Flag("inverse"),
  };
}

}  // namespace troupe
