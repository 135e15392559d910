#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"

namespace troupe {

// As in "1.50 GiB".
std::string FormatBytes(int64_t bytes);

// Reads "80GiB", "1.5 GB" or a plain number of bytes.
absl::StatusOr<int64_t> ParseBytes(std::string_view text);

}  // namespace troupe
