#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/lower/lower.h"
#include "job/search/strategy.h"

namespace troupe {

struct ChosenStrategy {
  Strategy strategy;
  std::string explanation;
};

// Both are optional.
struct SearchObserver {
  std::function<void(const std::string&)> progress;
  std::function<bool()> wants_stop;  // Asked before each plan. The search then returns kCancelled.
};

// Estimates many strategies, plans the most promising, and returns the one with the shortest
// modelled step among those that fit `memory_limit` on every rank. It varies only what both `fixed`
// and the job leave open. The refusal says by how much nothing fits. No clock decides anything, so
// all ranks choose alike.
absl::StatusOr<ChosenStrategy> SearchStrategies(const JobFile& file, const Strategy& fixed,
                                                int ranks, int64_t memory_limit,
                                                const Target& target,
                                                const SearchObserver& observer = {});

}  // namespace troupe
