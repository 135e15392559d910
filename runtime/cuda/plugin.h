// The boundary between a program and libtroupe_cuda.so. Both come from one build, so C++ objects
// may cross it.
#pragma once

#include <memory>

#include "base/status.h"
#include "runtime/cuda/cuda_backend.h"

namespace troupe {

// The plug-in's entry point.
extern "C" void TroupeNewCudaBackend(absl::StatusOr<std::unique_ptr<CudaBackend>>* result);

// The file that TROUPE_CUDA_PLUGIN names, or null.
const char* ChosenCudaPlugin();

// Loads that plug-in, or else the one near the running program, for the life of the process. That
// needs NVIDIA's libraries, but no driver. Fails with kFailedPrecondition.
absl::StatusOr<decltype(&TroupeNewCudaBackend)> OpenCudaPlugin();

}  // namespace troupe
