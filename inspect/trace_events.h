// What all events of a trace file have in common.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "inspect/timeline.h"

namespace troupe::inspect {

// To the nanosecond.
inline std::string FormatTimestamp(double microseconds) {
  const int64_t nanoseconds = std::llround(std::abs(microseconds) * 1000);
  return absl::StrCat(microseconds < 0 ? "-" : "", nanoseconds / 1000, ".",
                      absl::Dec(nanoseconds % 1000, absl::kZeroPad3));
}

// Perfetto takes tid 0 for the pid, and would merge the stream of that number with compute.
inline int TrackOf(int rank, int stream) {
  constexpr int kSpare = 4;
  const int track = stream < kSpare ? stream : stream + 1;
  return track != kCompute && track == rank ? kSpare : track;
}

}  // namespace troupe::inspect
