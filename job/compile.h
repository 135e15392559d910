// From a job to the graph of one step, which is the same on every rank. lower/lower.h then takes a
// rank's Plan from it.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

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

// A step that measures `rows` held-out samples, with the variables as `training` stores them.
absl::StatusOr<Graph> CompileEvaluation(const JobFile& file, const Graph& training, int64_t rows,
                                        const Target& target = {});

// A step that continues a sequence with the language model that the job trains.
absl::StatusOr<Graph> CompileDecoder(const JobFile& file, int ranks, const Sampling& sampling,
                                     const Target& target = {},
                                     const PassObserver& observer = nullptr);

// The samples that one evaluation step takes: a micro-batch, so that it fits where training does.
absl::StatusOr<int64_t> EvaluationBatch(const JobFile& file);

}  // namespace troupe
