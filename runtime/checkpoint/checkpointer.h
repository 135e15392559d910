#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/buffer.h"
#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/checkpoint/store.h"
#include "runtime/execute/rank.h"
#include "runtime/execute/state_view.h"
#include "runtime/options.pb.h"

namespace troupe {

// Saves and restores a run's variables and optimiser state. Every rank makes each call but
// `failed`, while no step runs, and all get the same status.
class Checkpointer {
 public:
  // Locks the folder. Of the options, it reads those that start with "checkpoint".
  static absl::StatusOr<std::unique_ptr<Checkpointer>> Open(const proto::RunOptions& options,
                                                            Rank& rank, Notifier notify);

  // Says what Resume and Begin read and write, so it comes before them. The state's plan, which was
  // compiled from `job`, must last until the next call.
  absl::Status SetState(const StateView& state, const proto::Job& job, int64_t batches_per_epoch);

  // Restores the newest checkpoint, if there is one, and returns its step.
  absl::StatusOr<std::optional<int64_t>> Resume(int64_t last_step);

  // Waits for the checkpoint before, copies the state to the host, and writes it in the background.
  absl::Status Begin(int64_t step);
  // Waits until the checkpoint is published. Once one has failed, this and Begin say so.
  absl::Status Finish();
  // Whether this rank's writing has failed. From any thread.
  bool failed() const { return failed_; }

 private:
  Checkpointer(const proto::RunOptions& options, Rank& rank, Notifier notify);
  Transport& host() const { return *rank_.host; }
  Stream& stream() const { return *rank_.streams[proto::Actor::COMPUTE]; }

  absl::Status Restore(const StoredCheckpoint& stored) const;
  absl::Status AllocateCopy();
  absl::Status CopyState();
  absl::Status Write() const;

  Rank& rank_;
  const Notifier notify_;
  const int keep_;
  const bool is_periodic_;
  StateView state_;
  std::unique_ptr<CheckpointStore> store_;
  proto::Manifest manifest_;
  std::optional<int64_t> stored_step_;  // Of the last that was read or begun.

  Buffer copy_;
  std::vector<HostShard> shards_;          // In that copy.
  std::vector<const std::byte*> sources_;  // Of each, on the device.

  bool writing_ = false;
  absl::Status status_;  // The writer's, while it runs.
  std::atomic<bool> failed_ = false;
  std::jthread writer_;  // Last, so that it ends first.
};

}  // namespace troupe
