#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "job/plan/plan.pb.h"

namespace troupe {

// Reads the gradients' norms in each step's metrics. The device skips an update whose norm is not
// finite; this says so, and ends a run that does nothing else.
class GradientWatch {
 public:
  struct Limit {
    int steps = 0;        // How many skipped updates in a row are an error. 0: no number is.
    std::string setting;  // What the user sets that with.
  };
  struct Gradient {
    std::string variable;
    size_t metric = 0;  // Has its squared norm.
  };
  struct Verdict {
    double norm = 0;      // Over all gradients.
    std::string notice;   // Empty unless the update was skipped.
    absl::Status status;  // An error from the step that reaches the limit until one updates again.
  };

  explicit GradientWatch(Limit limit) : limit_(std::move(limit)) {}

  // In the job's order. A plan that does not train has none.
  static std::vector<Gradient> GradientsOf(const proto::Plan& plan);

  // `step` counts from 1. Steps of different plans count as one sequence.
  Verdict Observe(int64_t step, std::span<const Gradient> gradients,
                  std::span<const float> metrics);

 private:
  const Limit limit_;
  int64_t skipped_ = 0;
  std::string first_cause_;
};

}  // namespace troupe
