#include "runtime/observe/clock.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "base/host_stream.h"

namespace troupe {

// No rank leaves a gather before all have entered it. So each round bounds the offset of every
// clock from both sides, and the best rounds bound it to about one message's latency.
absl::StatusOr<ClockReading> ReadClocks(Transport& host, const std::function<int64_t()>& now) {
  constexpr int kRounds = 8;
  Transport::Group everyone(host.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  TROUPE_ASSIGN_OR_RETURN(const auto groups, host.Connect({&everyone, 1}, {}));
  HostStream stream;
  std::array<int64_t, 2> mine = {};  // When this rank entered and left the round before.
  const std::vector<int64_t> counts(host.size(), mine.size());
  std::vector<int64_t> all(host.size() * mine.size());
  int64_t least = std::numeric_limits<int64_t>::min();
  int64_t most = std::numeric_limits<int64_t>::max();
  for (int round = 0; round <= kRounds; ++round) {
    const int64_t entered = now();
    TROUPE_RETURN_IF_ERROR(
        host.AllGather(groups[0], mine.data(), all.data(), counts, DType::kI64, stream));
    const int64_t left = now();
    if (round > 0) {
      least = std::max(least, mine[0] - all[1]);
      most = std::min(most, mine[1] - all[0]);
    }
    mine = {entered, left};
  }
  // Ranks on one host read the same clock, and an estimate could only be worse.
  if (least <= 0 && 0 <= most) return ClockReading{all[1], all[1], 0};
  return ClockReading{all[1] + std::midpoint(least, most), all[1], std::abs(most - least) / 2};
}

int64_t ReferenceTime(int64_t own, const ClockReading& first, const ClockReading& last) {
  const auto span = static_cast<double>(last.own - first.own);
  const double rate = span > 0 ? static_cast<double>(last.reference - first.reference) / span : 1;
  return first.reference + std::llround(static_cast<double>(own - first.own) * rate);
}

}  // namespace troupe
