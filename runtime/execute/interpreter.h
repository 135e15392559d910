#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "actor/firing.h"
#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/execute/bound_instruction.h"
#include "runtime/execute/fault_watch.h"
#include "runtime/execute/rank.h"
#include "runtime/execute/step.h"

namespace troupe {

class Trace;

// Where one of a plan's buffers lies. Its slots are filled in rotation, one for each piece, and a
// piece is a step or a micro-batch.
struct BufferAddress {
  std::byte* first_slot = nullptr;
  int64_t slot_bytes = 0;
  int64_t slots = 1;
  int64_t pieces_per_step = 1;

  std::byte* At(const Firing& firing) const {
    if (slots == 1) return first_slot;
    const int64_t piece = firing.step * pieces_per_step + (pieces_per_step > 1 ? firing.index : 0);
    return first_slot + piece % slots * slot_bytes;
  }
};

// Runs bound instructions: those of a plan's actors, and those of eager ops. The two differ only in
// where the buffers lie. A plan sets their addresses once, and an eager op before each run.
class Interpreter {
 public:
  // One run of a block. An eager op needs only the stream, the workspace and the settings.
  struct Call {
    Stream* stream = nullptr;
    std::span<std::byte> workspace;
    StepSettings settings;
    // Picks the buffers' slots. It counts the steps that this plan has run, whatever their numbers.
    Firing firing;
    const Feed* feed = nullptr;
    const std::function<bool()>* wants_stop = nullptr;
    Trace* trace = nullptr;
    bool captures = false;  // The stream notes the work down in a CUDA graph, and runs nothing.
  };

  // The rank and the watch outlive it.
  Interpreter(Rank& rank, FaultWatch& faults, size_t buffers)
      : rank_(rank), faults_(faults), buffers_(buffers) {}

  BufferAddress& buffer(size_t index) { return buffers_[index]; }
  const BufferAddress& buffer(size_t index) const { return buffers_[index]; }

  // Every rank calls it, before any block communicates. It opens the groups of `plan`, and the
  // connections that the exchanges in `blocks` need.
  absl::Status Connect(const proto::Plan& plan, std::span<const BoundBlock> blocks);

  // Replaces each run of consecutive kernels by a CUDA graph, inside loops too. The buffers must
  // have their final addresses.
  absl::Status CaptureCudaGraphs(BoundBlock& block, int64_t firings_per_step,
                                 std::span<std::byte> workspace);

  // Queues the block's work on the call's stream. Different blocks may run on different threads.
  absl::Status Run(BoundBlock& block, const Call& call);

 private:
  struct Frame;

  absl::Status Capture(BoundCudaGraph& graph, std::span<std::byte> workspace);

  absl::Status RunBlock(BoundBlock& block, Frame& frame);
  absl::Status Execute(BoundKernel& kernel, Frame& frame);
  absl::Status Execute(BoundStopFlag& flag, Frame& frame);
  absl::Status Execute(BoundSettings& settings, Frame& frame);
  absl::Status Execute(BoundCopy& copy, Frame& frame);
  absl::Status Execute(BoundLoad& load, Frame& frame);
  absl::Status Execute(BoundCollective& collective, Frame& frame);
  absl::Status Execute(BoundExchange& exchange, Frame& frame);
  absl::Status Execute(BoundLoop& loop, Frame& frame);
  absl::Status Execute(BoundCudaGraph& graph, Frame& frame);

  Rank& rank_;
  FaultWatch& faults_;
  std::vector<BufferAddress> buffers_;
  std::vector<Transport::GroupId> groups_;
};

// What stands for the step in the random numbers of one iteration of a loop. Changing it would
// change the results of stored runs.
int64_t StepOfIteration(int64_t step, int64_t iteration);

}  // namespace troupe
