// Runs a job from start to end.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <ostream>
#include <string>

#include "base/status.h"
#include "comm/transport.h"
#include "job/format/job_file.h"
#include "job/plan/plan.pb.h"
#include "runtime/cuda/cuda_backend.h"
#include "runtime/execute/rank.h"
#include "runtime/execute/step.h"
#include "runtime/options.pb.h"

namespace troupe {

// What the ranks of one process have in common.
struct Process {
  CudaBackend* cuda = nullptr;  // Null: the ranks compute on the CPU.
  std::ostream* progress = nullptr;
  std::ostream* notices = nullptr;
  FiringHook before_firing;
  // Optional. Once it is set in any process, all ranks finish the same step, write their checkpoint
  // and their files, and return kCancelled.
  const std::atomic<bool>* stop = nullptr;

  // Prints a notice, unless it is empty.
  void Notify(const std::string& notice) const;
};

// One rank's part. All ranks return the same status, unless a device or the transport fails: the
// failing rank then aborts the others. kInvalidArgument means that the run was refused.
absl::Status RunRank(const JobFile& file, const proto::RunOptions& options, const Process& process,
                     Transport& host);

// Where the job's relative file names start.
std::filesystem::path DataFolder(const JobFile& file, const proto::RunOptions& options);

}  // namespace troupe
