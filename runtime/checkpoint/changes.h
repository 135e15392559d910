// Notes in a manifest how a run was set up, so that a resumed run can say what differs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "job/job.pb.h"
#include "runtime/checkpoint/manifest.pb.h"

namespace troupe {

// Leaves out all that only the layout changes.
void DescribeJob(const proto::Job& job, proto::Manifest& manifest);

// The name of what each of the job's op fingerprints stands for.
std::vector<std::string> FingerprintedOps(const proto::Job& job);

// The settings, ops and data that differ, as in "train.steps: 10 -> 20". Empty if none do. `ops`
// are the FingerprintedOps of the current job.
std::string DescribeChanges(const proto::Manifest& stored, const proto::Manifest& current,
                            const std::vector<std::string>& ops);

}  // namespace troupe
