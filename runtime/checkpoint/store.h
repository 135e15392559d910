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
  // Where ranks write until the checkpoint is whole.
  std::filesystem::path DraftOf(int64_t step) const;
  // Gives the draft its name, unless another rank has, and then keeps only the newest checkpoints.
  absl::Status Publish(int64_t step, int keep) const;
  void DiscardDraft(int64_t step) const;
  // Frees the names of checkpoints after `step`, which are damaged, without deleting them.
  absl::Status SetAsideAfter(int64_t step) const;

 private:
  explicit CheckpointStore(std::filesystem::path folder) : folder_(std::move(folder)) {}
  absl::StatusOr<std::string> Claim(const Notifier& notify);
  absl::Status Join(int rank, const std::string& claim);
  int SetLock(int16_t type) const;

  const std::filesystem::path folder_;
  int lock_ = -1;
};

}  // namespace troupe
