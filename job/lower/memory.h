#pragma once

#include "job/plan/plan.pb.h"
#include "job/plan/target.h"

namespace troupe {

// Gives every buffer its offset, and fills in plan.memory().
void PlanMemory(const Target& target, proto::Plan& plan);

}  // namespace troupe
