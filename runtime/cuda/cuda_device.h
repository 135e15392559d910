#pragma once

#include <memory>

#include "base/status.h"
#include "runtime/device/device.h"

namespace troupe::cuda {

// Several devices may stand for the same GPU.
absl::StatusOr<std::unique_ptr<Device>> NewCudaDevice(int ordinal);

}  // namespace troupe::cuda
