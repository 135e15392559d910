#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "actor/firing.h"
#include "actor/runner.h"
#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/arena.h"
#include "runtime/fault_watch.h"
#include "runtime/observe/trace.h"
#include "runtime/rank.h"

namespace troupe {

// A Plan's instructions, bound once to kernels, transports and addresses. A firing then allocates
// nothing and looks nothing up by name, inside loops too.
class BoundPlan {
 public:
  // Writes `region` of an input's tensor for step number `step`. It may change region.start[0].
  using Reader = std::function<absl::Status(int input, int64_t step, Region& region, void* out)>;
  // Called on an actor's thread before each of its firings. Tests delay actors with it.
  using FiringHook = std::function<void(int rank, const proto::Actor& actor)>;

  // What this points to outlives the bound plan.
  struct Setup {
    const proto::Plan* plan = nullptr;
    Rank* rank = nullptr;
    const Arena* arena = nullptr;
    Reader read;
    Trace* trace = nullptr;
    FiringHook before_firing;
    int64_t first_step = 0;  // Firings count steps from here; data and kernels from 0.
    // Optional: whether this rank wants the run to stop. Asked once a step, on the compute thread.
    std::function<bool()> wants_stop;
  };

  explicit BoundPlan(Setup setup);
  ~BoundPlan();

  // Prepares every kernel.
  absl::Status Bind();
  // Every rank calls it, after Bind.
  absl::Status Connect();

  // By proto::Actor::Stream.
  const std::vector<Stream*>& streams() const { return streams_; }
  FaultWatch& faults() const { return *faults_; }
  const float* ReportOf(int64_t step) const;

  Runner::Callbacks Callbacks();
  // While no step runs: has the next one begin with the plan's opening.
  void Reopen() { opens_ = true; }

 private:
  struct Address;
  struct Bound;
  struct Cursor;
  using Instructions = google::protobuf::RepeatedPtrField<proto::Instruction>;

  Address AddressOf(const proto::Operand& operand) const;
  // `ops` counts the actor's instructions, as Trace::Scope numbers them.
  absl::StatusOr<std::vector<Bound>> BindAll(const Instructions& instructions, int& ops);
  absl::Status BindOne(const proto::Instruction& instruction, Bound& bound, int& ops);

  // On a GPU, a stretch of kernels starts as one CUDA graph. All are recorded before step 1.
  int64_t FiringsPerStep(const proto::Actor& actor) const;
  absl::Status RecordStretches(std::vector<Bound>& instructions, const proto::Actor& actor);
  absl::Status Record(Bound& stretch, const proto::Actor& actor);
  absl::Status Replay(Bound& stretch, Cursor& cursor);

  absl::Status Fire(const Firing& firing);
  absl::Status RunAll(std::vector<Bound>& instructions, Cursor& cursor);
  absl::Status RunLoop(Bound& bound, Cursor cursor);
  void Load(Bound& bound, const Cursor& cursor);
  absl::Status Communicate(Bound& bound, const Launch& launch);

  const Setup setup_;
  const proto::Plan& plan_;
  std::vector<Stream*> streams_;
  Buffer host_memory_;
  std::unique_ptr<FaultWatch> faults_;
  std::vector<Transport::GroupId> groups_;
  std::vector<std::vector<Bound>> actors_;
  std::vector<Bound> opening_;
  bool opens_ = false;
};

}  // namespace troupe
