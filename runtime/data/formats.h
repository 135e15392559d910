// The binary formats of data files. Each parser takes a whole, decompressed file, and returns a
// view of it whose size has been checked. Errors leave out the file's name.
#pragma once

#include <string_view>

#include "base/status.h"
#include "runtime/data/stored_array.h"

namespace troupe {

// A .npy or IDX file, told apart by content. The array has at least one axis.
absl::StatusOr<StoredArray> ParseRows(std::string_view file);

// Token files, as arrays with one axis.
absl::StatusOr<StoredArray> ParseByteTokens(std::string_view file);
absl::StatusOr<StoredArray> ParseUint16Tokens(std::string_view file);
absl::StatusOr<StoredArray> ParseLlmcShard(std::string_view file);

}  // namespace troupe
