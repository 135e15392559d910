#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/buffer.h"
#include "base/status.h"
#include "runtime/device/device.h"

namespace troupe {

// Bad data cannot stop a step, because collectives cannot be cancelled. It is noted here, the step
// ends with no update, and the step's summary tells every rank to stop.
class FaultWatch {
 public:
  static absl::StatusOr<std::unique_ptr<FaultWatch>> Create(Device& device);

  // For kernels.
  Fault* fault() const { return reinterpret_cast<Fault*>(device_.get()); }
  // Returns the id of a kernel that takes only the values that `description` names. Kernels with
  // one description share an id, so eager ops that come and go do not make the list grow.
  int64_t AddKernel(const std::string& description);

  // For what the host finds, such as an unreadable row or a runaway loop. From any thread.
  void Note(int64_t step, const absl::Status& error);
  // On the compute stream, before the step's summary is taken.
  absl::Status Collect(int64_t step, Stream& stream);
  // This rank's fault, if it had one by the end of `step`.
  absl::Status StatusAfter(int64_t step);
  // Forgets the fault, so that later steps update again. No step may be running.
  absl::Status Clear(Stream& stream);

  // Writes a float to the device: 1 if `stop`, else 0.
  absl::Status WriteStop(bool stop, void* to, Stream& stream) const {
    return stream.Copy(to, &copies().stop_values[stop ? 1 : 0], sizeof(float));
  }

 private:
  // In pinned memory.
  struct HostCopies {
    Fault on_host;
    Fault none;
    std::array<float, 2> stop_values;
    std::array<Fault, 2> by_step;  // The next step runs while the host looks at this one.
  };
  HostCopies& copies() const { return *reinterpret_cast<HostCopies*>(host_.get()); }

  Buffer device_;
  Buffer host_;
  std::vector<std::string> descriptions_;  // By id, from 1.
  std::unordered_map<std::string, int64_t> ids_;

  std::mutex mutex_;
  int64_t on_host_step_ = INT64_MAX;
  absl::Status on_host_;
};

}  // namespace troupe
