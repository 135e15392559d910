#pragma once

#include <string_view>

#include "base/status.h"
#include "runtime/data/input_file.h"

namespace troupe {

inline constexpr std::string_view kGzipMagic = "\x1F\x8B\x08";

// Decompresses every member into memory. Errors leave out the file's name.
absl::StatusOr<InputFile> Gunzip(InputFile file);

}  // namespace troupe
