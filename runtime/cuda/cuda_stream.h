#pragma once

#include <memory>

#include "base/status.h"
#include "base/stream.h"
#include "runtime/device/device.h"

namespace troupe::cuda {

absl::StatusOr<std::unique_ptr<Stream>> NewCudaStream(int ordinal, Device::StreamRole role);

}  // namespace troupe::cuda
