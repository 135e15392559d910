#pragma once

#include <cstdint>

#include "job/plan.pb.h"

namespace troupe {

// Gives every buffer its offset, and fills in plan.memory().
void PlanMemory(int64_t workspace_bytes, proto::Plan& plan);

}  // namespace troupe
