#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/buffer.h"
#include "base/status.h"
#include "base/stream.h"
#include "job/kinds/device_kind.h"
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
  // What plans may hope to use. It does not depend on what other programs hold at the moment, so
  // that the same job is planned the same way each time.
  virtual int64_t capacity_bytes() const { return INT64_MAX; }
  // What Allocate could hand out now.
  virtual absl::StatusOr<int64_t> AvailableBytes() const = 0;

  // Both give zeroed memory. Host memory is pinned where that makes copies asynchronous.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes) = 0;
  virtual absl::StatusOr<Buffer> AllocateHost(int64_t bytes) = 0;

  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream(StreamRole role) = 0;
  // Refuses, by name, a kind or dtype that this device has no kernel for.
  virtual KernelOrError NewKernel(const KernelSpec& spec) = 0;

  // Sets counters in this device's memory, after the work that the stream has been given so far.
  virtual absl::Status WriteCounters(const StepCounters& values, StepCounters* to,
                                     Stream& /*stream*/) {
    *to = values;
    return absl::OkStatus();
  }

  // The slow paths that kernels have taken since the last call, each with its reason. One that was
  // reported before is not reported again.
  virtual std::vector<std::string> TakeFallbacks() { return {}; }

  // Whether it costs less to start a recording of several kernels than to start each.
  virtual bool records() const { return false; }
  // Calls `launches` with a stream on which kernels are noted down instead of run. The result runs
  // them all, with the same pointers, and takes only the stream from its own Launch.
  virtual KernelOrError Record(absl::FunctionRef<absl::Status(Stream&)> /*launches*/) {
    return absl::UnimplementedError("this device does not record kernels");
  }
};

}  // namespace troupe
