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
#include "runtime/options.pb.h"
#include "runtime/rank.h"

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

  // Every rank calls it, and all fail together. Null if the options ask for no trace. Firings count
  // their steps from `first_step`.
  static absl::StatusOr<std::unique_ptr<Trace>> Open(const proto::Plan& plan,
                                                     const proto::RunOptions& options, Rank& rank,
                                                     int64_t first_step);

  // Every rank calls it, however the run ended. After a failure the transport may be aborted, so no
  // rank communicates. Returns what this rank should tell the user, if anything.
  absl::StatusOr<std::string> Finish(const absl::Status& run);

 private:
  // Time counts from here, so ranks make theirs as they leave a collective.
  Trace(const proto::Plan& plan, Transport& host, int64_t first_step,
        std::unique_ptr<AtomicFile> file)
      : plan_(plan), host_(host), first_step_(first_step), file_(std::move(file)) {}

  absl::Status Write() const;
  void Record(Span span);
  std::string Events() const;

  const proto::Plan& plan_;
  Transport& host_;
  const int64_t first_step_;
  const std::unique_ptr<AtomicFile> file_;  // Rank 0's.
  const Clock::time_point origin_ = Clock::now();
  std::array<std::vector<Span>, proto::Actor::Stream_ARRAYSIZE> spans_;
};

}  // namespace troupe
