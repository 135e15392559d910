// The parts of a pipeline. A stage is the ranks that work together, and a chunk is a run of the
// model's ops on one stage. Ops placed on ranks 0, 1, 0, 1 are four chunks on two stages.
#pragma once

#include <map>

#include "job/graph/graph.h"

namespace troupe {

// Numbers the stages as the forward pass reaches them. Placements that share a rank cannot work at
// the same time, and so share a stage.
class Stages {
 public:
  explicit Stages(const Graph& graph);

  int Of(const Placement* placement) const;
  int count() const { return count_; }

 private:
  std::map<const Placement*, int> numbers_;
  int count_ = 0;
};

// Before autograd. Numbers the chunks from 0, and gives each origin its own.
void AssignChunks(Graph& graph);
int CountChunks(const Graph& graph);

}  // namespace troupe
