#pragma once

#include "inspect/report.h"
#include "inspect/timeline.h"

namespace troupe::inspect {

// The timeline has at least one rank.
Report Analyze(const Timeline& timeline);

}  // namespace troupe::inspect
