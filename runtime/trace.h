#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "actor/firing.h"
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
    Firing firing;
    const proto::Collective* collective = nullptr;  // Null for the whole firing.
    Clock::time_point start;
    Clock::time_point end;
  };

  // Records its own lifetime, on the thread of the actor's stream. Without a trace it does nothing.
  class Scope {
   public:
    Scope(Trace* trace, const Firing& firing, const proto::Collective* collective)
        : trace_(trace),
          span_{firing, collective, trace != nullptr ? Clock::now() : Clock::time_point()} {}
    ~Scope() {
      if (trace_ != nullptr) trace_->Record(span_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Trace* trace_;
    Span span_;
  };

  // Time counts from here, so ranks make theirs as they leave a collective.
  explicit Trace(const proto::Plan& plan) : plan_(plan) {}

  // Whether a stream filled up, so that later spans are missing.
  bool truncated() const;

  // Every rank calls it, once its streams are idle. `file` is rank 0's.
  absl::Status Write(Transport& host, AtomicFile* file) const;

 private:
  void Record(Span span);
  std::string Events() const;

  const proto::Plan& plan_;
  const Clock::time_point origin_ = Clock::now();
  std::array<std::vector<Span>, proto::Actor::Stream_ARRAYSIZE> spans_;
};

}  // namespace troupe
