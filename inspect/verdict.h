#pragma once

#include <vector>

#include "inspect/report.h"
#include "inspect/timeline.h"

namespace troupe::inspect {

// What slows or stopped the run, given the rest of its report. Nothing for a healthy one.
std::vector<Finding> Judge(const Timeline& timeline, const Report& report);

}  // namespace troupe::inspect
