#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "comm/transport.h"
#include "job/plan/target.h"
#include "runtime/cuda/cuda_backend.h"
#include "runtime/device/device.h"
#include "runtime/execute/diagnostics.h"

namespace troupe {

namespace proto {
class RunOptions;
}  // namespace proto

// One rank's device, streams and connections.
struct Rank {
  // Every rank calls it, and all fail together. With `cuda` the device is a GPU.
  static absl::StatusOr<std::unique_ptr<Rank>> Open(Transport& host, CudaBackend* cuda,
                                                    const proto::RunOptions& options);

  int index() const { return host->rank(); }
  Transport& device_transport() const { return nccl != nullptr ? *nccl : *host; }

  // Every rank calls it. What the user should know and has not been told, of any rank: how the
  // ranks are set up, and the slow paths that their kernels have taken.
  absl::StatusOr<std::vector<std::string>> GatherNotices();

  // For kernels on the compute stream, which one thread at a time uses. SetCounters writes only
  // what has changed.
  const StepCounters* counters() const {
    return reinterpret_cast<StepCounters*>(counter_memory.get());
  }
  absl::Status SetCounters(const StepCounters& values, Stream& stream);

  Transport* host = nullptr;  // Moves host memory.
  std::unique_ptr<Device> device;
  Buffer counter_memory;
  StepCounters written_counters;
  Target target;                     // What this rank's plans are compiled for.
  std::vector<int> sharers;          // The ranks that use the same memory, this one included.
  std::vector<std::string> notices;  // Of this rank, until they are gathered.
  std::set<std::string> gathered_notices;

  std::vector<std::unique_ptr<Stream>> owned_streams;
  std::vector<Stream*> streams;  // By proto::Actor::Stream.
  std::unique_ptr<Transport> nccl;
  Diagnostics diagnostics;
  std::shared_ptr<void> watch;  // Lets the control plane collect those.
};

// Runs `main` for every rank, on threads of this process.
absl::Status RunOnThreads(int ranks, const std::function<absl::Status(Transport& host)>& main);

}  // namespace troupe
