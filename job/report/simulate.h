#pragma once

#include <span>
#include <vector>

#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "job/report/hardware.h"

namespace troupe {

struct SimulatedStep {
  double seconds = 0;
  std::vector<double> compute_seconds;  // For each plan.
};

// Runs one step of several ranks' plans through the register protocol, with a modelled clock and no
// data. Every collective and every send blocks until all who take part have reached it. Fails,
// naming who waits for what, if the step cannot finish or a message lacks its other end. Without
// `overlaps`, a rank communicates on its compute stream.
absl::StatusOr<SimulatedStep> Simulate(std::span<const proto::Plan> plans, const Hardware& hardware,
                                       bool overlaps);

// Drops what no report reads: the buffers, and the kernels and copies, whose time on `hardware`
// stays. A long job's plan is almost all of those.
void Summarize(const Hardware& hardware, proto::Plan& plan);

}  // namespace troupe
