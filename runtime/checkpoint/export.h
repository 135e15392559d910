#pragma once

#include <filesystem>

#include "base/status.h"
#include "runtime/checkpoint/store.h"

namespace troupe {

// Writes the whole variables of a checkpoint, or of the newest in a folder of them, as the file
// that --save would have written. It holds one shard at a time, and a run may be using the folder.
absl::Status ExportCheckpoint(const std::filesystem::path& folder,
                              const std::filesystem::path& file, const Notifier& notify);

}  // namespace troupe
