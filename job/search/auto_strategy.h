#pragma once

#include <cstdint>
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

// Plans the job under many strategies, and returns the one with the shortest modelled step among
// those that fit `memory_limit` on every rank. It varies only what both `fixed` and the job leave
// open. The refusal says by how much nothing fits.
absl::StatusOr<ChosenStrategy> SearchStrategies(const JobFile& file, const Strategy& fixed,
                                                int ranks, int64_t memory_limit,
                                                const Target& target);

}  // namespace troupe
