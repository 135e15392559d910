#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/buffer.h"
#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/checkpoint/frozen.h"
#include "runtime/checkpoint/store.h"
#include "runtime/execute/rank.h"
#include "runtime/execute/state_view.h"
#include "runtime/options.pb.h"

namespace troupe {

// What a checkpoint says of a run, besides its state.
struct CheckpointedRun {
  const proto::Job* job = nullptr;
  int64_t batches_per_epoch = 1;
  std::vector<uint64_t> input_fingerprints;
  // Unset where the client may write any variable between steps, so that none counts as frozen.
  std::optional<FrozenSource> frozen;
  // Otherwise only the fingerprints of large frozen variables are kept, and a resume must have
  // them.
  bool stores_frozen = true;
};

struct Resumption {
  std::string folder;
  int64_t step = 0;
  bool evaluated = false;
  Metadata metadata;
};

struct CheckpointStep {
  int64_t step = 0;  // The last that is done.
  bool evaluated = false;
  // For state that may be spoilt: no earlier checkpoint is removed to make room.
  bool keeps_earlier = false;
  std::string script_state;
};

// Saves and restores a run's variables and optimiser state. Every rank makes each call but
// `failed`, while no step runs, and all get the same status.
class Checkpointer {
 public:
  // Locks the folder. Of the options, it reads those that start with "checkpoint".
  static absl::StatusOr<std::unique_ptr<Checkpointer>> Open(const proto::RunOptions& options,
                                                            Rank& rank, Notifier notify);

  // Says what the next three read and write, so it comes before them. The state's plan, which was
  // compiled from the run's job, must last until the next call.
  absl::Status SetState(const StateView& state, CheckpointedRun run);

  // Restores the newest checkpoint, if there is one.
  absl::StatusOr<std::optional<Resumption>> Resume(int64_t last_step);
  // A run with frozen variables calls it before its first step, once they have their values. It
  // stores them, and notes the metadata that goes with the weights.
  absl::Status Start(const Metadata& metadata);

  // Waits for the checkpoint before, copies the state to the host, and writes it in the background.
  absl::Status Begin(const CheckpointStep& step);
  // Waits until the checkpoint is published. Once one has failed, this and Begin say so.
  absl::Status Finish();
  // Whether this rank's writing has failed. From any thread.
  bool failed() const { return failed_; }

 private:
  Checkpointer(const proto::RunOptions& options, Rank& rank, Notifier notify);
  Transport& host() const { return *rank_.host; }
  Stream& stream() const { return *rank_.streams[proto::Actor::COMPUTE]; }

  absl::Status Restore(StoredCheckpoint& stored) const;
  absl::Status Upload(const StoredCheckpoint& stored, const VariableNames& except) const;
  absl::Status AllocateCopy();
  absl::Status CopyState();
  absl::Status Write() const;

  Rank& rank_;
  const Notifier notify_;
  const int keep_;
  const bool is_periodic_;
  StateView state_;
  std::optional<FrozenSource> frozen_;
  bool stores_frozen_ = true;
  VariableNames stored_once_;     // Those are not in each checkpoint.
  std::vector<std::string> ops_;  // What the manifest's op fingerprints stand for.
  std::unique_ptr<CheckpointStore> store_;
  proto::Manifest manifest_;
  std::optional<int64_t> stored_step_;  // Of the last that was read or begun.

  Buffer copy_;
  std::vector<TensorShard> shards_;
  std::vector<const std::byte*> sources_;  // Of each shard, on the device.
  std::vector<int64_t> offsets_;           // Of each, in the copy.

  int kept_after_writing_ = 0;
  bool writing_ = false;
  absl::Status status_;  // The writer's, while it runs.
  std::atomic<bool> failed_ = false;
  std::jthread writer_;  // Last, so that it ends first.
};

}  // namespace troupe
