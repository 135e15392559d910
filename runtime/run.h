// Runs a job from start to end.
#pragma once

#include <ostream>

#include "base/status.h"
#include "comm/transport.h"
#include "job/job_file.h"
#include "runtime/cuda/cuda_backend.h"
#include "runtime/executor.h"
#include "runtime/options.pb.h"

namespace troupe {

// What the ranks of one process have in common.
struct Process {
  CudaBackend* cuda = nullptr;  // Null: the ranks compute on the CPU.
  std::ostream* progress = nullptr;
  std::ostream* notices = nullptr;
  Executor::FiringHook before_firing;
};

// One rank's part. All ranks return the same status, unless a device or the transport fails: the
// failing rank then aborts the others. kInvalidArgument means that the run was refused.
absl::Status RunRank(const JobFile& file, const proto::RunOptions& options, const Process& process,
                     Transport& host);

// All ranks, as threads of this process.
absl::Status RunOnThreads(const JobFile& file, const proto::RunOptions& options,
                          const Process& process, int ranks);

}  // namespace troupe
