#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "base/host_stream.h"

namespace troupe {

// Behaves as a CUDA stream does: a thread of its own does the work some time after it is queued,
// and only events order it with other streams.
class DeferredStream : public HostStream {
 public:
  DeferredStream() : device_([this] { Work(); }) {}
  ~DeferredStream() override;

  // An empty task ends the device's thread.
  void Queue(std::function<void()> task);

  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override;
  absl::Status Record(Event& event) override;
  absl::Status Wait(Event& event) override;
  absl::Status Synchronize() override;
  absl::Status Copy(void* to, const void* from, int64_t bytes) override;
  absl::Status Sum(void* total, std::span<const void* const> terms, int64_t count,
                   DType dtype) override;

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<std::function<void()>> tasks_;
  std::thread device_;
};

}  // namespace troupe
