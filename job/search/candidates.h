#pragma once

#include <vector>

#include "job/job.pb.h"
#include "job/search/estimate.h"
#include "job/search/strategy.h"

namespace troupe {

// All strategies that differ from `fixed` in what both it and the job leave open, the plainer
// first.
std::vector<Strategy> Candidates(const proto::Job& job, const Strategy& fixed, int ranks,
                                 int ranks_per_host, const Estimator& model);

}  // namespace troupe
