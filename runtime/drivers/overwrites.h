#pragma once

#include "base/status.h"
#include "job/format/job_file.h"
#include "runtime/options.pb.h"

namespace troupe {

// Refuses a run that would write one of its files over another, over a checkpoint, or over the job,
// its data or its weights. Only --save may replace a file that is read, and only that of --load.
absl::Status CheckNothingIsOverwritten(const JobFile& file, const proto::RunOptions& options);

}  // namespace troupe
