#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/status.h"
#include "runtime/data/dataset.h"
#include "runtime/executor.h"

namespace troupe {

struct EvaluationResult {
  int64_t samples = 0;
  double loss = 0;
  std::optional<double> accuracy;  // For a job with one cross-entropy.
};

// Measures every held-out sample exactly once: whole batches with one plan, and the rest with a
// second, smaller one, so that nothing is padded or dropped.
class Evaluator {
 public:
  // Held-out rows that one plan measures.
  struct Part {
    int64_t first_row = 0;
    int64_t batch = 0;
    int64_t batches = 0;
  };
  static std::vector<Part> PartsOf(int64_t rows, int64_t batch);

  // Every rank calls it, with a plan for each part. `setup` has neither a plan nor a reader.
  static absl::StatusOr<Evaluator> Create(std::vector<Part> parts,
                                          std::span<const proto::Plan> plans,
                                          const Dataset& dataset, BoundPlan::Setup setup);

  // Every rank calls it, while no training step runs.
  absl::StatusOr<EvaluationResult> Run();

 private:
  std::vector<Part> parts_;
  std::vector<std::unique_ptr<Executor>> executors_;
};

}  // namespace troupe
