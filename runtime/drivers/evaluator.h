#pragma once

#include <cstdint>
#include <vector>

#include "base/status.h"
#include "job/compile.h"
#include "runtime/data/dataset.h"
#include "runtime/observe/progress.h"
#include "runtime/session/session.h"

namespace troupe {

// Measures the held-out rows as one batch, in slices that fit where training does. The host adds up
// the slices' terms of each sum over the rows; job/passes/held_out.h says how that works.
class Evaluator {
 public:
  // `plans` has one of the session's plans for each part. The parts' graphs are no longer needed.
  // `inputs` is the number of the job's.
  Evaluator(Session& session, const Dataset& dataset, int inputs, Evaluation evaluation,
            std::vector<PlanId> plans);

  // Every rank calls it, while no training step runs. Random ops draw by the steps that are done,
  // so a resumed run measures what an unbroken one does.
  absl::StatusOr<EvaluationResult> Run(int64_t steps_done);

 private:
  absl::Status Feed(const Evaluation::Part& part, int input, int64_t slice, Region& region,
                    void* out) const;
  void AddTerms(const Evaluation::Part& part, const Metrics& metrics);

  Session& session_;
  const Dataset& dataset_;
  const int inputs_;
  const Evaluation evaluation_;
  const std::vector<PlanId> plans_;
  std::vector<std::vector<double>> totals_;  // Of each sum.
};

}  // namespace troupe
