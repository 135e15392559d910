// The `main` of the examples that print a job for `troupe run` or `troupe plan`.
#pragma once

#include <gflags/gflags.h>

#include <iostream>
#include <string>

#include "base/status.h"

inline int PrintJob(int argc, char** argv, const char* purpose,
                    absl::StatusOr<std::string> (*write_job)()) {
  gflags::SetUsageMessage(purpose);
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const absl::StatusOr<std::string> job =
      argc == 1 ? write_job() : troupe::Refusal("takes only flags; --helpshort lists them");
  if (job.ok() && std::cout << *job << std::flush) return 0;
  std::cerr << argv[0] << ": " << (job.ok() ? "cannot write the job" : job.status().message())
            << '\n';
  return 2;
}
