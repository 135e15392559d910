#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/dtype.h"
#include "base/status.h"

namespace troupe {

// A point in a stream's work. One that was never recorded counts as reached.
class Event {
 public:
  virtual ~Event() = default;
  // Blocks the calling thread until the point is reached.
  virtual absl::Status Synchronize() = 0;
};

// A queue of work that runs in order. One thread at a time uses it, after calling Bind.
class Stream {
 public:
  virtual ~Stream() = default;

  // Prepares the calling thread: selects the GPU, or sizes the thread team.
  virtual absl::Status Bind() = 0;

  virtual absl::StatusOr<std::unique_ptr<Event>> NewEvent() = 0;
  // `event` comes from this stream's NewEvent.
  virtual absl::Status Record(Event& event) = 0;
  // Later work waits for `event`, which may belong to any stream, the host's included.
  virtual absl::Status Wait(Event& event) = 0;
  // Blocks the calling thread until all queued work is done.
  virtual absl::Status Synchronize() = 0;

  // Either side may be host memory or the memory of this stream's device.
  virtual absl::Status Copy(void* to, const void* from, int64_t bytes) = 0;
  // total[i] = terms[0][i] + terms[1][i] + ..., in that order. `total` may be one of the terms.
  virtual absl::Status Sum(void* total, std::span<const void* const> terms, int64_t count,
                           DType dtype) = 0;

  // The cudaStream_t, or null on the host.
  virtual void* native_handle() = 0;
};

}  // namespace troupe
