// Puts all ranks' times on rank 0's clock.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

#include "base/status.h"
#include "comm/transport.h"

namespace troupe {

inline int64_t SteadyNanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// What two clocks showed at one moment, in nanoseconds.
struct ClockReading {
  int64_t own = 0;
  int64_t reference = 0;
  int64_t error = 0;  // The most by which the moments may differ.
};

// Every rank calls it. The reference is rank 0's clock.
absl::StatusOr<ClockReading> ReadClocks(Transport& host,
                                        const std::function<int64_t()>& now = SteadyNanoseconds);

// The reference's time for an `own` one. Two readings also correct for drift; they may be the same.
int64_t ReferenceTime(int64_t own, const ClockReading& first, const ClockReading& last);

}  // namespace troupe
