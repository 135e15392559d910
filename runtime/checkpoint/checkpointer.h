#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "base/buffer.h"
#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/arena.h"
#include "runtime/checkpoint/store.h"
#include "runtime/options.pb.h"
#include "runtime/rank.h"

namespace troupe {

// Saves and restores a run's variables and optimiser state. Every rank makes each call but
// `failed`, while no step runs, and all get the same status.
class Checkpointer {
 public:
  // What this points to outlives the checkpointer.
  struct Setup {
    const proto::Job* job = nullptr;
    const proto::RunOptions* options = nullptr;
    const proto::Plan* plan = nullptr;
    Rank* rank = nullptr;
    const Arena* arena = nullptr;
    int64_t batches_per_epoch = 1;
    Notifier notify;
  };
  static absl::StatusOr<std::unique_ptr<Checkpointer>> Open(const Setup& setup);

  // Restores the newest checkpoint, if there is one, and returns its step.
  absl::StatusOr<std::optional<int64_t>> Resume(int64_t last_step);

  // Waits for the checkpoint before, copies the state to the host, and writes it in the background.
  absl::Status Begin(int64_t step);
  // Waits until the checkpoint is published. Once one has failed, this and Begin say so.
  absl::Status Finish();
  // Whether this rank's writing has failed. From any thread.
  bool failed() const { return failed_; }

 private:
  explicit Checkpointer(Setup setup) : setup_(std::move(setup)) {}
  Transport& host() const { return *setup_.rank->host; }
  Stream& stream() const { return *setup_.rank->streams[proto::Actor::COMPUTE]; }
  int keep() const;

  absl::Status Restore(const StoredCheckpoint& stored) const;
  absl::Status AllocateCopy();
  absl::Status CopyState();
  absl::Status Write() const;

  const Setup setup_;
  std::unique_ptr<CheckpointStore> store_;
  proto::Manifest manifest_;
  std::optional<int64_t> stored_step_;  // Of the last that was read or begun.

  Buffer copy_;
  std::vector<HostShard> shards_;          // In that copy.
  std::vector<const std::byte*> sources_;  // Of each, in the arena.

  bool writing_ = false;
  absl::Status status_;  // The writer's, while it runs.
  std::atomic<bool> failed_ = false;
  std::jthread writer_;  // Last, so that it ends first.
};

}  // namespace troupe
