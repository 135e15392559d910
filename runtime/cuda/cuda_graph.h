#pragma once

#include "absl/functional/function_ref.h"
#include "runtime/device/kernel.h"

namespace troupe::cuda {

// Device::Record, as a CUDA graph on GPU `ordinal`. Its kernels are loaded when this returns.
KernelOrError RecordGraph(int ordinal, absl::FunctionRef<absl::Status(Stream&)> launches);

}  // namespace troupe::cuda
