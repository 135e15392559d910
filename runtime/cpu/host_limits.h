// What Linux lets this process use. A container's limits are in its control groups, of version 1 or
// 2, and the rest of /proc does not show them. `root` goes before each path, for tests.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/status.h"

namespace troupe {

// Memory that can be had without swapping or passing a group's limit.
absl::StatusOr<int64_t> AvailableHostBytes(const std::string& root = "");

// The least of the group's cpuset and its CPU quota, rounded up, if it has either.
std::optional<int> ControlGroupCores(const std::string& root = "");

}  // namespace troupe
