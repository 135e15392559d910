// A back end that is planned for as a GPU is, and computes with the CPU's kernels. It tests what
// the compiler and the runtime do only for GPUs: uploads, recorded launches, and the forms of
// attention and of the image kernels that the CPU lacks.
#pragma once

#include <atomic>
#include <cstdint>

#include "runtime/cuda/cuda_backend.h"

namespace troupe {

class StandInGpu final : public CudaBackend {
 public:
  int device_count() const override { return 1; }
  absl::StatusOr<std::string> DeviceIdentity(int /*ordinal*/) const override { return "stand-in"; }
  absl::StatusOr<std::unique_ptr<Device>> NewDevice(int ordinal) override;
  absl::StatusOr<std::unique_ptr<Transport>> NewNcclTransport(Transport& /*host*/, int /*ordinal*/,
                                                              bool /*shares_gpu*/) override {
    return absl::UnimplementedError("the stand-in has no NCCL");
  }

  // Kernels that ran by themselves, and as part of a recording.
  std::atomic<int64_t> launched = 0;
  std::atomic<int64_t> replayed = 0;
};

}  // namespace troupe
