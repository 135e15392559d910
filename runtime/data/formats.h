// The binary formats of data files. Each parser takes a decompressed file, and returns an array
// whose size has been checked against it. Errors leave out the file's name.
#pragma once

#include "base/status.h"
#include "runtime/data/stored_array.h"

namespace troupe {

// A .npy or IDX file, told apart by content. The array has at least one axis.
absl::StatusOr<StoredArray> ParseRows(const InputFile& file);

// Token files, as arrays with one axis. Raw ones have no header, and ids of type `type`.
absl::StatusOr<StoredArray> ParseRawTokens(const InputFile& file, ElementType type);
absl::StatusOr<StoredArray> ParseLlmcShard(const InputFile& file);

}  // namespace troupe
