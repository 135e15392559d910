// From a job to the graph of one step, which is the same on every rank. lower/lower.h then takes a
// rank's Plan from it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/graph/graph.h"
#include "job/passes/decode.h"
#include "job/plan/target.h"

namespace troupe {

// Is shown the graph after each pass, before the verifier is. The first pass is "import".
using PassObserver = std::function<void(std::string_view pass, const Graph& graph)>;

// A training step, or a forward step if the job has no `train`.
absl::StatusOr<Graph> CompileStep(const JobFile& file, int ranks, const Target& target = {},
                                  const PassObserver& observer = nullptr);

// The SBP in which a variable of this name is stored already. Null: as the job says.
using StoredAs = std::function<const Sbps*(const std::string& name)>;
// A step that gives the job's outputs in its training precision, and trains nothing.
absl::StatusOr<Graph> CompileForward(const JobFile& file, int ranks, const StoredAs& stored_as,
                                     const Target& target = {});

// The steps that measure all held-out rows as one batch; see passes/held_out.h.
struct Evaluation {
  // Consecutive slices of rows that one graph measures.
  struct Part {
    Graph graph;
    int64_t first_row = 0;
    int64_t rows = 0;
    int64_t slices = 1;
    std::vector<int> sums;  // Whose terms are its first metrics.
  };
  std::vector<Part> parts;       // In the order in which they run. The last reports the loss.
  std::vector<TensorType> sums;  // Their totals are the inputs after the job's own.
  std::string notice;
};
// A slice is at most a micro-batch, so it fits where training does. The variables lie as `training`
// stores them.
absl::StatusOr<Evaluation> CompileEvaluation(const JobFile& file, const Graph& training,
                                             int64_t rows, const Target& target = {});

// A step that continues a sequence with the language model that the job trains.
absl::StatusOr<Graph> CompileDecoder(const JobFile& file, int ranks, const Sampling& sampling,
                                     const Target& target = {},
                                     const PassObserver& observer = nullptr);

}  // namespace troupe
