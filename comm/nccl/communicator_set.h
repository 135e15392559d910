#pragma once

#include <nccl.h>

#include <mutex>
#include <shared_mutex>
#include <vector>

#include "base/status.h"

namespace troupe {

// `action` completes "cannot ...", as in "all-reduce".
absl::Status NcclStatus(ncclResult_t result, const char* action);

// Owns the communicators of all the ranks in a process. NCCL does not tell a rank that its peer has
// given up, so when ranks are threads, the one that fails must stop the others' kernels too.
class CommunicatorSet {
 public:
  // Blocks until all `size` members have called it, each with its own GPU current.
  absl::StatusOr<ncclComm_t> Join(const ncclUniqueId& id, int size, int member);
  // Does nothing after Abort, which has freed the communicator.
  void Destroy(ncclComm_t communicator);

  // Makes `calls` as one NCCL group, unless Abort came first. `calls` returns an ncclResult_t.
  template <typename Calls>
  absl::Status Issue(const char* action, Calls calls) {
    const std::shared_lock lock(in_use_);
    TROUPE_RETURN_IF_ERROR(abort_status());
    TROUPE_RETURN_IF_ERROR(NcclStatus(ncclGroupStart(), action));
    const ncclResult_t queued = calls();
    const ncclResult_t started = ncclGroupEnd();
    TROUPE_RETURN_IF_ERROR(abort_status());
    return NcclStatus(queued == ncclSuccess ? started : queued, action);
  }

  // Ends the kernels of every communicator, and frees them all.
  void Abort(const absl::Status& reason);
  // kAborted after Abort.
  absl::Status abort_status() const;

 private:
  std::shared_timed_mutex in_use_;  // Shared by the threads that are inside a call to NCCL.
  mutable std::mutex mutex_;        // Guards the members below.
  absl::Status abort_status_;
  std::vector<ncclComm_t> live_;
};

}  // namespace troupe
