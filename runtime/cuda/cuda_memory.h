#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/buffer.h"
#include "base/status.h"

namespace troupe::cuda {

// Both give zeroed memory.
absl::StatusOr<Buffer> AllocateOnGpu(int ordinal, int64_t bytes);
absl::StatusOr<Buffer> AllocatePinned(int ordinal, int64_t bytes);

// New memory on the GPU that holds a copy of `values`.
absl::StatusOr<Buffer> UploadToGpu(int ordinal, std::span<const std::byte> values);

}  // namespace troupe::cuda
