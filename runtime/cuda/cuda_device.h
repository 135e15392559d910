#pragma once

#include <memory>
#include <string_view>

#include "base/status.h"
#include "runtime/device/device.h"

namespace troupe::cuda {

// Several devices may stand for the same GPU. `libraries` goes into its description.
absl::StatusOr<std::unique_ptr<Device>> NewCudaDevice(int ordinal, std::string_view libraries);

}  // namespace troupe::cuda
