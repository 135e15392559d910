#pragma once

#include <string_view>

#include "base/status.h"
#include "runtime/data/stored_array.h"

namespace troupe {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Reads the header of a file that starts with kNpyMagic. The caller checks the array's size.
absl::StatusOr<StoredArray> ParseNpyHeader(const InputFile& file);

}  // namespace troupe
