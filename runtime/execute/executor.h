#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "actor/runner.h"
#include "base/status.h"
#include "runtime/execute/interpreter.h"
#include "runtime/execute/running_backup.h"
#include "runtime/execute/state_view.h"
#include "runtime/execute/step.h"

namespace troupe {

// The numbers that a plan reports after a step, such as the loss. All ranks have the same.
struct Metrics {
  const proto::Plan* plan = nullptr;
  std::span<const float> values;  // In the order of the plan's names. Valid until the next step.

  std::optional<double> Find(std::string_view name) const;
};

// Runs one plan's actors step after step, on a thread for each stream.
class Executor {
 public:
  // The rank, the plan and the memory outlive the executor.
  struct Setup {
    Rank* rank = nullptr;
    StateView state;
    std::byte* scratch = nullptr;  // Of ScratchBytes(plan).
    FiringHook before_firing;
    // Optional: whether this rank wants the run to stop. Asked once a step, on the compute thread.
    std::function<bool()> wants_stop;
  };
  struct Steps {
    StepSettings settings;  // Of the first. Each later one has the next number.
    int64_t count = 1;
    Feed feed;
    Trace* trace = nullptr;
  };
  using AfterStep = std::function<void(int64_t step, const Metrics& metrics)>;

  // The memory that a plan needs only while it runs: the shared workspace and the transients.
  static int64_t ScratchBytes(const proto::Plan& plan);

  // Every rank calls it, and all fail together. It prepares every kernel and connection.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(Setup setup);

  // Every rank calls it. It calls `after_step` as each step ends, while the next is already
  // running. If a rank wants to stop, all finish the same step and return kCancelled. After bad
  // data all return the same error, no variable has been updated since, and Run can be called
  // again.
  absl::Status Run(Steps steps, const AfterStep& after_step);

  // For `after_step`, on all ranks at once: starts no further step.
  void Stop() { stopping_ = true; }

  // Whether a device or the transport has failed. The executor then runs nothing more, and its
  // threads may use the last feed and trace until it is destroyed.
  bool is_broken() const { return !failure_.ok(); }

 private:
  explicit Executor(Setup setup);

  absl::Status BindActors();
  void PlaceBuffers();
  absl::Status StartThreads();
  std::span<std::byte> workspace() const;

  absl::Status Fire(const Firing& firing);
  absl::Status Await(int64_t steps);
  Metrics MetricsOf(int64_t step) const;
  absl::Status Recover(int64_t faulty_step, int64_t admitted);

  const Setup setup_;
  const proto::Plan& plan_;
  Rank& rank_;
  const std::vector<Stream*> streams_;  // By proto::Actor::Stream.
  Buffer host_memory_;
  std::unique_ptr<FaultWatch> faults_;
  RunningBackup running_backup_;
  std::optional<Interpreter> interpreter_;
  std::vector<BoundBlock> actors_;
  BoundBlock prologue_;

  // The runner counts this plan's steps from 0, whatever numbers the client gives them.
  int64_t finished_steps_ = 0;
  // The actors' threads read these three, so Run sets them only while no step is admitted.
  Steps steps_;
  int64_t steps_before_run_ = 0;
  bool prologue_is_due_ = false;

  bool stopping_ = false;
  absl::Status failure_;
  std::atomic<bool> running_ = false;
  std::unique_ptr<Runner> runner_;  // After what its threads use, so that they stop first.
  Diagnostics::Registration waits_;
};

}  // namespace troupe
