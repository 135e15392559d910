#pragma once

#include <cstdint>
#include <optional>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/graph/graph.h"

namespace troupe {

struct ImportOptions {
  int ranks = 1;
  // Set for the graph that evaluates this many held-out samples: dropout is off, nothing is
  // trained, and the job's outputs are left out.
  std::optional<int64_t> evaluation_rows;
  // The job gives only its outputs, as if it had no `train`.
  bool forward_only = false;
};

// Checks a job and turns it into a forward graph, with every tied name merged into its root.
// Graph::origins starts with the job's ops, in order.
absl::StatusOr<Graph> Import(const JobFile& file, const ImportOptions& options);

}  // namespace troupe
