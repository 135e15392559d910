// The way to NVIDIA GPUs. Everything behind it is in a plug-in, so that a program which uses this
// header starts fast and runs where NVIDIA's libraries are absent.
#pragma once

#include <memory>
#include <string>

#include "base/status.h"
#include "comm/transport.h"
#include "runtime/device/device.h"

namespace troupe {

// Serves all the ranks of a process, from any thread.
class CudaBackend {
 public:
  virtual ~CudaBackend() = default;

  virtual int device_count() const = 0;
  // The GPU's UUID, which tells whether two ranks share it.
  virtual absl::StatusOr<std::string> DeviceIdentity(int ordinal) const = 0;
  virtual absl::StatusOr<std::unique_ptr<Device>> NewDevice(int ordinal) = 0;

  // Every rank calls it. `host` moves host memory between the same ranks and outlives the result,
  // whose Connect and Abort use it. Only processes may share a GPU here; threads cannot.
  virtual absl::StatusOr<std::unique_ptr<Transport>> NewNcclTransport(Transport& host, int ordinal,
                                                                      bool shares_gpu) = 0;
};

// Call it once in a process, before the ranks' threads start. Fails with kNotFound when there is no
// NVIDIA driver or no GPU, and with kFailedPrecondition when there is a GPU that cannot be used.
absl::StatusOr<std::unique_ptr<CudaBackend>> LoadCudaBackend();

}  // namespace troupe
