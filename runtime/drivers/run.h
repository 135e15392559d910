// Runs a job from start to end.
#pragma once

#include <filesystem>

#include "base/status.h"
#include "comm/transport.h"
#include "job/format/job_file.h"
#include "job/plan/plan.pb.h"
#include "runtime/drivers/process.h"
#include "runtime/execute/rank.h"
#include "runtime/options.pb.h"

namespace troupe {

// One rank's part. All ranks return the same status, unless a device or the transport fails: the
// failing rank then aborts the others. kInvalidArgument means that the run was refused.
absl::Status RunRank(const JobFile& file, const proto::RunOptions& options, const Process& process,
                     Transport& host);

// Where the job's relative file names start.
std::filesystem::path DataFolder(const JobFile& file, const proto::RunOptions& options);

}  // namespace troupe
