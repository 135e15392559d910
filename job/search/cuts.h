// Where to cut a job's list of ops.
#pragma once

#include <span>
#include <vector>

#include "job/report/hardware.h"
#include "job/search/model_cost.h"

namespace troupe {

// Each op's pipeline stage, so that the slowest stage, transfers included, is as fast as it can be.
// It cuts only where the fewest activations cross, as between the halves of a transformer's blocks,
// unless there are too few such places. There must be an op for each stage.
std::vector<int> CutIntoStages(std::span<const OpProfile> ops, int stages,
                               const Hardware& hardware);

// Whether each op is recomputed. The rest are kept as checkpoints, at narrow places so far apart
// that they and one recomputed segment take least memory together.
std::vector<bool> ChooseRecomputed(std::span<const OpProfile> ops);

// The same for the ops that have no product and feed only matmuls, such as norms and activations.
// Their results are a third of what a transformer keeps, and take little time.
std::vector<bool> ChooseCheapRecomputed(const Graph& graph, int ops);

}  // namespace troupe
