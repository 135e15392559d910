#pragma once

#include <cmath>
#include <cstdint>

#include "job/kinds/layers.h"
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
  bool time_major = false;

  // Where a row of x or y starts.
  TROUPE_HOST_DEVICE int64_t Row(int64_t sample, int64_t head, int64_t moment) const {
    const int64_t within = time_major ? moment * heads + head : head * time + moment;
    return (sample * heads * time + within) * 2 * pairs;
  }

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
  const auto [base, interleaved, inverse, time_major] = spec.op.As<ops::Rotary>();
  return {
      .batch = x[0],
      .heads = x[time_major ? 2 : 1],
      .time = x[time_major ? 1 : 2],
      .pairs = x[3] / 2,
      .position_batch_stride = positions.size() == 2 && positions[0] != 1 ? positions[1] : 0,
      .base = base,
      .interleaved = interleaved,
      .inverse = inverse,
      .time_major = time_major,
  };
}

}  // namespace troupe
