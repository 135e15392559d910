// Collectives of all ranks for set-up and reports, over any transport that moves host memory. Every
// rank calls them, in the same order as its other calls.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "comm/transport.h"

namespace troupe {

// Every rank's string, in rank order.
absl::StatusOr<std::vector<std::string>> AllGatherStrings(Transport& transport,
                                                          std::string_view mine);

// The same on rank 0, and no strings elsewhere.
absl::StatusOr<std::vector<std::string>> GatherStrings(Transport& transport, std::string_view mine);

// The code and message of the lowest rank that failed, or OK if none did.
absl::Status AgreeOn(Transport& transport, const absl::Status& mine);

}  // namespace troupe
