#pragma once

#include <string>

#include "job/plan/plan.pb.h"

namespace troupe {

// Says what fills a rank's memory, and what to try against the largest part.
std::string MemoryAdvice(const proto::Memory& memory);

}  // namespace troupe
