#pragma once

#include "base/status.h"
#include "job/job.pb.h"

namespace troupe {

// Checks the numbers in `train` and `evaluation`, and that each variable's group exists.
absl::Status CheckSettings(const proto::Job& job);

// Checks what a variable says of itself, apart from its layout.
absl::Status CheckVariable(const proto::Variable& variable);

}  // namespace troupe
