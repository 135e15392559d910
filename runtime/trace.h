#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "base/status.h"
#include "comm/transport.h"
#include "job/plan.pb.h"
#include "runtime/data/atomic_file.h"

namespace troupe {

// Records one rank's firings and collectives, for a Chrome trace of all ranks.
class Trace {
 public:
  using Clock = std::chrono::steady_clock;

  struct Span {
    int actor = 0;
    const proto::Collective* collective = nullptr;  // Null for the actor's whole firing.
    int64_t step = 0;
    int64_t micro_batch = 0;
    Clock::time_point start;
  };

  // Time counts from here, so ranks make theirs as they leave a collective.
  explicit Trace(const proto::Plan& plan) : plan_(plan) {}

  // Ends a span now. Called on the thread of the actor's stream.
  void Record(const Span& span);
  // Whether a stream filled up, so that later spans are missing.
  bool truncated() const;

  // Every rank calls it, once its streams are idle. `file` is rank 0's.
  absl::Status Write(Transport& host, AtomicFile* file) const;

 private:
  std::string Events() const;

  const proto::Plan& plan_;
  const Clock::time_point origin_ = Clock::now();
  std::array<std::vector<std::pair<Span, Clock::time_point>>, proto::Actor::Stream_ARRAYSIZE>
      spans_;
};

}  // namespace troupe
