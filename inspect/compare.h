#pragma once

#include <string>
#include <vector>

#include "inspect/document.h"
#include "inspect/report.h"

namespace troupe::inspect {

struct Change {
  std::string name;
  double before = 0;
  double after = 0;
};

// Values are for one step. Each list but the first has the largest change first.
struct Comparison {
  std::vector<Change> step_ms;  // The step, then its four parts, as means over the ranks.
  // The rest are those of the rank that has most.
  std::vector<Change> actor_ms;
  std::vector<Change> op_ms;  // Empty unless both runs timed their ops.
  std::vector<Change> collective_bytes;
};

// Both reports have measured steps.
Comparison Compare(const Report& before, const Report& after);

// `before` and `after` describe the two runs.
Document DescribeComparison(const Comparison& comparison, const Document& before,
                            const Document& after);

}  // namespace troupe::inspect
