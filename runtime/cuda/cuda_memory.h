#pragma once

#include <cstdint>

#include "base/buffer.h"
#include "base/status.h"

namespace troupe::cuda {

// Both give zeroed memory.
absl::StatusOr<Buffer> AllocateOnGpu(int ordinal, int64_t bytes);
absl::StatusOr<Buffer> AllocatePinned(int ordinal, int64_t bytes);

}  // namespace troupe::cuda
