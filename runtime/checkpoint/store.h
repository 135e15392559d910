// The folder that holds a run's checkpoints, each in a subfolder named after its step.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/status.h"
#include "comm/transport.h"
#include "runtime/checkpoint/files.h"

namespace troupe {

using Notifier = std::function<void(const std::string& notice)>;

// Every rank calls it. The newest checkpoint in the folder that is whole, or nothing if it has
// none. Refuses a folder whose checkpoints are all damaged.
absl::StatusOr<std::optional<StoredCheckpoint>> FindNewest(const std::filesystem::path& store,
                                                           Transport& host, const Notifier& notify);

// Renames a damaged checkpoint, so that its name is free and nothing is deleted.
absl::Status SetAside(const std::filesystem::path& checkpoint);

// One rank's right to write in the folder.
class CheckpointStore {
 public:
  // Every rank calls it. Makes the folder, locks it, checks that all ranks see the same one, and
  // removes what an earlier run left half-written.
  static absl::StatusOr<std::unique_ptr<CheckpointStore>> Open(const std::filesystem::path& folder,
                                                               Transport& host,
                                                               const Notifier& notify);
  ~CheckpointStore();

  const std::filesystem::path& folder() const { return folder_; }
  // Tells this run from any other. All its ranks have the same.
  const std::string& run() const { return run_; }
  // Where ranks write until the checkpoint is whole.
  std::filesystem::path DraftOf(int64_t step) const;
  // Gives the draft its name, unless another rank has, and then keeps only the newest checkpoints.
  absl::Status Publish(int64_t step, int keep) const;
  void DiscardDraft(int64_t step) const;
  // Sets aside the checkpoints after `step`, which are damaged.
  absl::Status SetAsideAfter(int64_t step) const;

 private:
  explicit CheckpointStore(std::filesystem::path folder) : folder_(std::move(folder)) {}
  absl::StatusOr<std::string> Claim(const Notifier& notify);
  absl::Status Join(int rank, const std::string& claim);
  absl::Status AwaitLock(const Notifier& notify) const;
  int SetLock(int16_t type) const;

  const std::filesystem::path folder_;
  std::string run_;
  int lock_ = -1;
};

}  // namespace troupe
