// Checks before step 1 that need more than the job.
#pragma once

#include <cstdint>

#include "base/status.h"
#include "comm/transport.h"
#include "job/format/job_file.h"
#include "job/graph/graph.h"
#include "runtime/data/dataset.h"
#include "runtime/options.pb.h"

namespace troupe {

// Refuses a run that would write outputs which it never computes.
absl::StatusOr<int64_t> StepsToRun(const JobFile& file, const proto::RunOptions& options);

// Refuses a text with more distinct characters than the table that looks them up has rows.
absl::Status CheckVocabularies(const Graph& graph, const proto::Job& job, const Dataset& dataset);

// Every rank calls it. Ranks that differ in any of these would wait for one another for ever.
absl::Status CheckRanksAgree(Transport& host, const proto::Job& job,
                             const proto::RunOptions& options, const Dataset& dataset);

}  // namespace troupe
