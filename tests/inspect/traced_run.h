#pragma once

#include <string>

#include "base/status.h"
#include "inspect/trace_file.h"
#include "runtime/drivers/run.h"
#include "tests/support/test_job.h"

namespace troupe {

// Runs the job on threads, and reads the trace. That is `folder` / "trace.json", and the last
// firings go to `folder` / "crash".
inline absl::StatusOr<inspect::Timeline> TracedRun(const ScratchFolder& folder, const TestJob& job,
                                                   int ranks, const std::string& layout,
                                                   proto::RunOptions options,
                                                   const Process& process = {}) {
  job.WriteTo(folder.path());
  TROUPE_ASSIGN_OR_RETURN(const JobFile file, LaidOut(job, ranks, {.layout = layout}));
  options.set_data_dir(folder.path());
  options.set_load(folder / "start.safetensors");
  options.set_trace(folder / "trace.json");
  options.set_crash_dir(folder / "crash");
  options.set_threads(1);
  TROUPE_RETURN_IF_ERROR(
      RunOnThreads(ranks, [&](Transport& host) { return RunRank(file, options, process, host); }));
  return inspect::ReadTrace(options.trace());
}

inline proto::RunOptions ForSteps(int64_t steps) {
  proto::RunOptions options;
  options.set_steps(steps);
  return options;
}

}  // namespace troupe
