// Finds a trace's steps, and where each one's time went.
#pragma once

#include <cstdint>
#include <vector>

#include "inspect/causes.h"
#include "inspect/report.h"
#include "inspect/timeline.h"

namespace troupe::inspect {

// A step on one rank. It ends with its last firing on the compute stream, and starts when the step
// before ends or, after a pause such as an evaluation, with its own first firing.
struct RankStep {
  double start = 0;
  double end = 0;
  std::vector<int> computes;  // Its firings on the compute stream.
};

struct Step {
  int64_t number = 0;
  std::vector<RankStep> ranks;
};

// The steps that are whole on every rank. The first warms up, and is left out if there are others.
std::vector<Step> MeasuredSteps(const Timeline& timeline);

StepParts SplitStep(const Timeline& timeline, const Causes& causes, int rank, const RankStep& step);

}  // namespace troupe::inspect
