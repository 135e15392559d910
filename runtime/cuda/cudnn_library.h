#pragma once

#include <cudnn_graph.h>

#include <memory>
#include <mutex>
#include <utility>

#include "base/status.h"
#include "runtime/cuda/cudnn_descriptor.h"
#include "runtime/cuda/library_call.h"

namespace troupe::cuda {

// One thread at a time may use it.
using CudnnHandle = std::shared_ptr<cudnnContext>;

// What the kernels that call cuDNN on one device share.
struct CudnnLibrary {
  explicit CudnnLibrary(Rehearsal rehearsal) : rehearsal(std::move(rehearsal)) {}

  // Makes the handle, for the current GPU, so that jobs with no use for cuDNN do not load it.
  absl::Status Start() {
    if (handle != nullptr) return absl::OkStatus();
    cudnnHandle_t created = nullptr;
    TROUPE_RETURN_IF_ERROR(CudnnStatus(cudnnCreate(&created), "start"));
    handle = CudnnHandle(created, cudnnDestroy);
    return absl::OkStatus();
  }

  const Rehearsal rehearsal;
  std::mutex mutex;  // Guards the handle.
  CudnnHandle handle;
};

void AddAttentionKernels(KernelTable& table, const std::shared_ptr<CudnnLibrary>& library);
void AddConvolutionKernels(KernelTable& table, const std::shared_ptr<CudnnLibrary>& library);

}  // namespace troupe::cuda
