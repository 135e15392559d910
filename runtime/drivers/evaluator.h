#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/status.h"
#include "runtime/data/dataset.h"
#include "runtime/observe/progress.h"
#include "runtime/session/session.h"

namespace troupe {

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

  // `plans` has one of the session's plans for each part.
  Evaluator(Session& session, const Dataset& dataset, std::vector<Part> parts,
            std::vector<PlanId> plans)
      : session_(session), dataset_(dataset), parts_(std::move(parts)), plans_(std::move(plans)) {}

  // Every rank calls it, while no training step runs.
  absl::StatusOr<EvaluationResult> Run();

 private:
  Session& session_;
  const Dataset& dataset_;
  std::vector<Part> parts_;
  std::vector<PlanId> plans_;
  int64_t runs_ = 0;
};

}  // namespace troupe
