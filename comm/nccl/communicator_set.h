#pragma once

#include <nccl.h>

#include <mutex>
#include <shared_mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/status.h"

namespace troupe {

// `action` completes "cannot ...", as in "all-reduce". A call that is still in progress is no
// error.
absl::Status NcclStatus(ncclResult_t result, const char* action);

// Owns the communicators of all the ranks in a process. NCCL does not tell a rank that its peer has
// given up, so when ranks are threads, the one that fails must stop the others' kernels too.
//
// NCCL allows an abort only while no thread is inside a call on that communicator. So they are
// non-blocking: every call returns soon, and the waits below are polls that an abort can end.
class CommunicatorSet {
 public:
  // Returns when all `size` members have called it, each with its own GPU current.
  absl::StatusOr<ncclComm_t> Join(const ncclUniqueId& id, int size, int member);
  // Does nothing after Abort, which has freed the communicator.
  void Destroy(ncclComm_t communicator);

  // Makes `calls` on the communicator as one NCCL group, and returns once their kernels are queued.
  absl::Status Issue(const char* action, ncclComm_t communicator,
                     absl::FunctionRef<ncclResult_t()> calls);
  // Whether the communicator's last call is still in progress. Fails if that call, or a link since,
  // has failed. Callable from any thread.
  absl::StatusOr<bool> Poll(const char* action, ncclComm_t communicator);

  // Ends the kernels of every communicator, and frees them all.
  void Abort(const absl::Status& reason);
  // kAborted after Abort.
  absl::Status abort_status() const;

 private:
  // Makes a call to NCCL, unless Abort came first.
  absl::Status Call(const char* action, absl::FunctionRef<ncclResult_t()> call);
  absl::Status Await(const char* action, ncclComm_t communicator);

  std::shared_mutex in_use_;  // Shared by the threads that are inside a call to NCCL.
  mutable std::mutex mutex_;  // Guards the members below.
  absl::Status abort_status_;
  std::vector<ncclComm_t> live_;
};

}  // namespace troupe
