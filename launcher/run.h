// What `troupe run` shares with a pool.
#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "launcher/ranks.h"

namespace troupe {

// Without those of the control plane and the log.
std::vector<std::string> RunFlags();

// Turns those flags into options.
void ReadRunFlags(Launched& launched);
// The same, and then checks them against the job. The ranks return kCancelled if they were stopped.
absl::StatusOr<RankMain> PrepareRun(Launched& launched);

}  // namespace troupe
