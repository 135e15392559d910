// What `troupe attach` shares with a pool.
#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "launcher/ranks.h"

namespace troupe {

// Those of `troupe run` that mean something for a script, and its own.
std::vector<std::string> ScriptFlags();

// Only rank 0 needs the token. The ranks return kCancelled if they were stopped.
absl::StatusOr<RankMain> PrepareScript(Launched& launched, std::string token);

}  // namespace troupe
