// Where to cut a job's list of ops.
#pragma once

#include <span>
#include <vector>

#include "job/report/hardware.h"
#include "job/search/model_cost.h"

namespace troupe {

// Each op's pipeline stage, so that the slowest stage, transfers included, is as fast as it can be.
// There must be an op for each stage.
std::vector<int> CutIntoStages(std::span<const OpProfile> ops, int stages,
                               const Hardware& hardware);

// Whether each op is recomputed. The rest are kept as checkpoints, at narrow places so far apart
// that they and one recomputed segment take least memory together.
std::vector<bool> ChooseRecomputed(std::span<const OpProfile> ops);

}  // namespace troupe
