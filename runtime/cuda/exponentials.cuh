// Sums of exponentials in one reading, since a row of logits outgrows the nearer caches.
#pragma once

#include <cfloat>
#include <cmath>

#include "runtime/cuda/packet.cuh"

namespace troupe::cuda {

// A GPU has an instruction for this. Its error grows with the argument, and so only where the
// result is too small to matter to a softmax.
__device__ inline float FastExp(float x) { return exp2f(x * 1.44269504F); }

// exp(value - peak), which is 1 even when both are infinite.
__device__ inline float ExpBelow(float value, float peak) {
  return FastExp(value == peak ? 0 : value - peak);
}

// The sum of some exponentials is sum * exp(peak).
struct Exponentials {
  float peak = -FLT_MAX;  // Finite, so that minus infinity adds nothing.
  float sum = 0;

  __device__ __forceinline__ void RaisePeak(float value) {
    if (!(value > peak)) return;
    sum *= expf(peak - value);
    peak = value;
  }
  // Every thread of the block calls it.
  __device__ __forceinline__ Exponentials OfTeam(const Team& team) const {
    const float team_peak = team.Max(peak);
    return {team_peak, team.Sum(sum * ExpBelow(peak, team_peak))};
  }
};

__device__ __forceinline__ float LogSumExpOf(const Team& team, FloatPointer row, int64_t length) {
  Exponentials own;
  ForEachPacket(team, length, [&](Lanes lanes) {
    const Packet values = lanes.Load(row, -INFINITY);
    float largest = own.peak;
    ForEachLane([&](int i) { largest = fmaxf(largest, values.at[i]); });
    own.RaisePeak(largest);
    ForEachLane([&](int i) { own.sum += ExpBelow(values.at[i], own.peak); });
  });
  const Exponentials total = own.OfTeam(team);
  return total.peak + logf(total.sum);
}

}  // namespace troupe::cuda
