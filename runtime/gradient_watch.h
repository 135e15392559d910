#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "job/plan/plan.pb.h"

namespace troupe {

// Reads the gradients' norms in each step's metrics. The device skips an update whose norm is not
// finite; this says so, and ends a run that does nothing else.
class GradientWatch {
 public:
  GradientWatch(const proto::Plan& plan, int most_skipped_steps);

  struct Verdict {
    double norm = 0;     // Over all gradients.
    std::string notice;  // Empty unless the update was skipped.
  };
  // `step` counts from 1.
  Verdict Observe(int64_t step, std::span<const float> metrics);

  // An error once too many steps in a row have been skipped.
  const absl::Status& status() const { return status_; }

 private:
  struct Gradient {
    std::string variable;
    size_t metric = 0;
  };

  const int most_skipped_steps_;
  std::vector<Gradient> gradients_;  // In the job's order.
  int skipped_ = 0;
  std::string first_cause_;
  absl::Status status_;
};

}  // namespace troupe
