#pragma once

#include <vector>

#include "job/graph/graph.h"
#include "job/kinds/device_kind.h"
#include "job/report/hardware.h"
#include "job/schedule/in_flight.h"

namespace troupe {

// A graph with phases as the scheduler sees it. Costs and sizes are those of each stage's first
// rank.
struct ModelledPipeline {
  static constexpr int kNoWork = -1;

  PipelineModel model;
  std::vector<int> work_of_node;  // kNoWork for the prologue and the update.
};

ModelledPipeline ModelPipeline(const Graph& graph, const Hardware& hardware, DeviceKind device);

}  // namespace troupe
