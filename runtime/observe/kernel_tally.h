#pragma once

#include <vector>

#include "job/kinds/device_kind.h"
#include "job/plan/plan.pb.h"
#include "job/report/forecast.h"

namespace troupe {

// The kernels of one step, by kind, with the most bytes first. A loop counts as one iteration.
std::vector<KernelTally> TallyKernels(const proto::Plan& plan, DeviceKind device);

}  // namespace troupe
