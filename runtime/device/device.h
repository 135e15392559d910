#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/buffer.h"
#include "base/status.h"
#include "base/stream.h"
#include "job/device_kind.h"
#include "runtime/device/kernel.h"

namespace troupe {

// What one rank computes on. It outlives its buffers, streams and kernels.
class Device {
 public:
  enum class StreamRole : uint8_t {
    kCompute,
    kTransfer,  // Copies and collectives: one thread on a CPU, high priority on a GPU.
  };

  virtual ~Device() = default;

  virtual DeviceKind kind() const = 0;
  // For people, as in "CPU, 4 threads".
  virtual std::string description() const = 0;
  virtual int64_t workspace_bytes() const = 0;
  // What Allocate could hand out now.
  virtual absl::StatusOr<int64_t> AvailableBytes() const = 0;

  // Both give zeroed memory. Host memory is pinned where that makes copies asynchronous.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes) = 0;
  virtual absl::StatusOr<Buffer> AllocateHost(int64_t bytes) = 0;

  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream(StreamRole role) = 0;
  // Refuses, by name, a kind or dtype that this device has no kernel for.
  virtual KernelOrError NewKernel(const KernelSpec& spec) = 0;
};

}  // namespace troupe
