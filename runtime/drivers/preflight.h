// Checks before step 1 that need more than the job.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "comm/transport.h"
#include "job/format/job_file.h"
#include "job/graph/graph.h"
#include "runtime/data/dataset.h"
#include "runtime/data/safetensors.h"
#include "runtime/options.pb.h"

namespace troupe {

// Refuses a run that would write outputs which it never computes.
absl::StatusOr<int64_t> StepsToRun(const JobFile& file, const proto::RunOptions& options);

// Says where the job has a number that float32 cannot hold, which becomes infinite. Or is empty.
std::string OverflowNotice(const proto::Job& job);

// What --load names, or null if it is empty.
absl::StatusOr<std::unique_ptr<SafetensorsReader>> OpenWeights(const std::string& load);

// For each input, the smallest embedding table that it is looked up in, if there is one.
struct Lookup {
  std::string op;  // As messages name it.
  std::string table;
  Shape shape;
};
std::vector<std::optional<Lookup>> FindLookups(const Graph& graph, const proto::Job& job);

// Refuses a text with more characters than the table that looks them up has rows.
absl::Status CheckVocabularies(const std::vector<std::optional<Lookup>>& lookups,
                               const Dataset& dataset);

// Every rank calls these. Ranks that differ in their job or flags would wait for one another for
// ever, and those that differ in their data or weights would train a mixture.
absl::Status CheckSameJob(Transport& host, const proto::Job& job, const proto::RunOptions& options);
absl::Status CheckSameData(Transport& host, const proto::Job& job, const Dataset& dataset);
absl::Status CheckSameWeights(Transport& host, const SafetensorsReader* weights);

}  // namespace troupe
