#pragma once

#include <filesystem>

#include "base/status.h"
#include "comm/transport.h"
#include "runtime/drivers/process.h"
#include "runtime/options.pb.h"

namespace troupe {

// Every rank calls it. All run the same small jobs at once, with each op traced, and rank 0 writes
// the proto::Hardware that explains the times.
absl::Status Calibrate(const std::filesystem::path& path, const proto::RunOptions& options,
                       const Process& process, Transport& host);

}  // namespace troupe
