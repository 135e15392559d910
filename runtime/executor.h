#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "actor/runner.h"
#include "base/status.h"
#include "job/plan.pb.h"
#include "runtime/arena.h"
#include "runtime/fault_watch.h"
#include "runtime/rank.h"
#include "runtime/trace.h"

namespace troupe {

// Runs a Plan: binds its instructions to kernels, transports and addresses once, and hands its
// actors to the runner. A step then allocates nothing and looks nothing up by name.
class Executor {
 public:
  // Writes `region` of an input's tensor for the executor's step number `step`.
  using Reader = std::function<absl::Status(int input, int64_t step, Region& region, void* out)>;
  // Called on an actor's thread before each of its firings. Tests delay actors with it.
  using FiringHook = std::function<void(int rank, const proto::Actor& actor)>;

  struct Setup {
    const proto::Plan* plan = nullptr;
    Rank* rank = nullptr;
    const Arena* arena = nullptr;
    Reader read;
    Trace* trace = nullptr;
    FiringHook before_firing;
  };

  // Every rank calls it, and all fail together. What `setup` points to outlives the executor.
  static absl::StatusOr<std::unique_ptr<Executor>> Create(Setup setup);
  ~Executor();

  // Every rank calls it. Runs `count` more steps, and calls `after_step` with each one's number as
  // it ends, while the next is already running. After a fault, all ranks return the same error.
  absl::Status Run(int64_t count, const std::function<void(int64_t step)>& after_step);

  // For `after_step`: a metric of that step.
  bool HasMetric(std::string_view name) const;
  double Metric(std::string_view name) const;

 private:
  struct Address;
  struct Bound;

  explicit Executor(Setup setup);
  absl::Status Connect();
  absl::Status Prepare();
  Address AddressOf(const proto::Operand& operand) const;
  absl::StatusOr<Bound> Bind(const proto::Instruction& instruction);
  absl::Status Fire(const Firing& firing);
  absl::Status Execute(Bound& bound, const Launch& launch);
  absl::Status Communicate(Bound& bound, const Launch& launch);

  const Setup setup_;
  const proto::Plan& plan_;
  Buffer host_memory_;
  std::unique_ptr<FaultWatch> faults_;
  std::vector<Transport::GroupId> groups_;
  std::vector<std::vector<Bound>> actors_;
  int64_t finished_steps_ = 0;
  std::unique_ptr<Runner> runner_;  // Last, so that its threads stop first.
};

}  // namespace troupe
