#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/status.h"

namespace troupe {

// The paths that a path or glob pattern names, sorted by their bytes. A relative one starts at
// `folder`. A path that exists is not a pattern, and a pattern must match something.
absl::StatusOr<std::vector<std::filesystem::path>> ExpandFilePattern(
    const std::string& pattern, const std::filesystem::path& folder);

}  // namespace troupe
