// What a GPU's stream offers beside Stream. Reach it with dynamic_cast.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/status.h"

namespace troupe {

// Notes when the device reaches points in a stream's work.
class StreamTimer {
 public:
  virtual ~StreamTimer() = default;

  // On the stream's thread. Allocates nothing, and keeps any failure for Finish.
  virtual void Mark() = 0;
  // Once the stream is idle: each mark's time, in nanoseconds of the host's steady clock.
  virtual absl::StatusOr<std::vector<int64_t>> Finish() = 0;
};

class ProfiledStream {
 public:
  virtual ~ProfiledStream() = default;

  // While the stream is idle.
  virtual absl::StatusOr<std::unique_ptr<StreamTimer>> NewTimer(int64_t most_marks) = 0;

  // Names the calling thread's work for Nsight. Ranges nest.
  virtual void PushRange(const char* name) = 0;
  virtual void PopRange() = 0;
};

}  // namespace troupe
