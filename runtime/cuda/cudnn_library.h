#pragma once

#include <cudnn_graph.h>

#include <memory>
#include <mutex>

#include "base/status.h"
#include "runtime/cuda/library_call.h"

namespace troupe::cuda {

// One thread at a time may use it.
using CudnnHandle = std::shared_ptr<cudnnContext>;

// What the kernels that call cuDNN on one device share.
struct CudnnLibrary {
  // Makes the handle, for the current GPU, so that jobs with no use for cuDNN do not load it.
  absl::Status Start();

  std::shared_ptr<LibraryContext> context;
  std::mutex mutex;  // Guards the handle, and the caches of plans that were made with it.
  CudnnHandle handle;
};

void AddAttentionKernels(KernelTable& table, const std::shared_ptr<CudnnLibrary>& library);
void AddConvolutionKernels(KernelTable& table, const std::shared_ptr<CudnnLibrary>& library);

}  // namespace troupe::cuda
