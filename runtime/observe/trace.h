#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>

#include "actor/firing.h"
#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/execute/rank.h"
#include "runtime/options.pb.h"

namespace troupe {

// The steps that --trace_steps names, from 1 and with both ends included.
struct TraceWindow {
  int64_t first = 1;
  int64_t last = std::numeric_limits<int64_t>::max();
};
absl::StatusOr<TraceWindow> TraceWindowOf(const proto::RunOptions& options);

// Records one rank's firings and collectives: always the last ones, for when the run stalls or
// fails, and with --trace those of some steps, for a file of all ranks.
class Trace {
 public:
  // Records its own lifetime, on the thread of the actor's stream. Without a trace it does nothing.
  class Scope {
   public:
    // A whole firing.
    Scope(Trace* trace, const Firing& firing);
    // An op within one, numbered as ForEachInstruction visits the actor's.
    Scope(Trace* trace, const Firing& firing, int op);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Trace* trace_;
    int actor_;
  };

  // Every rank calls it, and all fail together. `first_step` is the next to run. Here and in the
  // firings that it is given, a step has its number in the whole training, from 0.
  static absl::StatusOr<std::unique_ptr<Trace>> Open(const proto::Plan& plan,
                                                     const proto::RunOptions& options, Rank& rank,
                                                     int64_t first_step);
  ~Trace();

  // Whether every op of this firing wants a Scope. A collective always does.
  bool TimesOps(const Firing& firing) const;

  // While no step runs. Steps from this one on are about to run again, as after a fault, and the
  // file must have each only once.
  void DiscardFrom(int64_t step);

  // Before a step runs. Its first load is recorded as starting that much earlier.
  void NoteWaitForBatch(int64_t step, std::chrono::nanoseconds wait);

  // From any thread, and without the other ranks. Only the first call writes the file, because it
  // sees what was stuck. Returns a line that says where it is.
  std::string WriteLastFirings(const absl::Status& cause);

  // Every rank calls it, however the run ended. After a failure the transport may be aborted, so no
  // rank communicates. Returns what this rank should tell the user, if anything.
  absl::StatusOr<std::string> Finish(const absl::Status& run);

 private:
  class Recorder;

  explicit Trace(std::unique_ptr<Recorder> recorder);

  const std::unique_ptr<Recorder> recorder_;
};

}  // namespace troupe
