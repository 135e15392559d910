#include "comm/nccl/communicator_set.h"

#include <chrono>
#include <thread>

namespace troupe {

absl::Status NcclStatus(ncclResult_t result, const char* action) {
  if (result == ncclSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("NCCL cannot ", action, ": ", ncclGetErrorString(result),
                                          ". ", ncclGetLastError(nullptr)));
}

absl::StatusOr<ncclComm_t> CommunicatorSet::Join(const ncclUniqueId& id, int size, int member) {
  TROUPE_RETURN_IF_ERROR(abort_status());
  ncclComm_t communicator = nullptr;
  TROUPE_RETURN_IF_ERROR(
      NcclStatus(ncclCommInitRank(&communicator, size, id, member), "create a communicator"));
  {
    const std::scoped_lock lock(mutex_);
    if (abort_status_.ok()) return live_.emplace_back(communicator);
  }
  ncclCommAbort(communicator);
  return abort_status();
}

void CommunicatorSet::Destroy(ncclComm_t communicator) {
  {
    const std::scoped_lock lock(mutex_);
    if (std::erase(live_, communicator) == 0) return;
  }
  ncclCommDestroy(communicator);
}

void CommunicatorSet::Abort(const absl::Status& reason) {
  std::vector<ncclComm_t> doomed;
  {
    const std::scoped_lock lock(mutex_);
    if (!abort_status_.ok()) return;
    abort_status_ = absl::AbortedError(reason.message());
    doomed.swap(live_);
  }
  // A call only queues work, so one that outlasts this wait is stuck, and only an abort frees it.
  const std::unique_lock quiet(in_use_, std::chrono::seconds(1));
  // Each abort waits for its kernels, which may be queued behind another communicator's.
  std::vector<std::jthread> aborts;
  aborts.reserve(doomed.size());
  for (ncclComm_t communicator : doomed) aborts.emplace_back(ncclCommAbort, communicator);
}

absl::Status CommunicatorSet::abort_status() const {
  const std::scoped_lock lock(mutex_);
  return abort_status_;
}

}  // namespace troupe
