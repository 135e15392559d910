#include "comm/nccl/communicator_set.h"

#include <chrono>
#include <thread>
#include <utility>

namespace troupe {

absl::Status NcclStatus(ncclResult_t result, const char* action) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("NCCL cannot ", action, ": ", ncclGetErrorString(result),
                                          ". ", ncclGetLastError(nullptr)));
}

absl::Status CommunicatorSet::Call(const char* action, absl::FunctionRef<ncclResult_t()> call) {
  const std::shared_lock lock(in_use_);
  TROUPE_RETURN_IF_ERROR(abort_status());
  return NcclStatus(call(), action);
}

absl::StatusOr<bool> CommunicatorSet::Poll(const char* action, ncclComm_t communicator) {
  ncclResult_t state = ncclSuccess;
  TROUPE_RETURN_IF_ERROR(Call(action, [&] {
    const ncclResult_t asked = ncclCommGetAsyncError(communicator, &state);
    return asked == ncclSuccess ? state : asked;
  }));
  return state == ncclInProgress;
}

absl::Status CommunicatorSet::Await(const char* action, ncclComm_t communicator) {
  // Queueing a kernel takes microseconds, but connecting to peers may take seconds.
  const auto sleep_from = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  for (;;) {
    TROUPE_ASSIGN_OR_RETURN(const bool in_progress, Poll(action, communicator));
    if (!in_progress) return absl::OkStatus();
    if (std::chrono::steady_clock::now() < sleep_from) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

absl::StatusOr<ncclComm_t> CommunicatorSet::Join(const ncclUniqueId& id, int size, int member) {
  constexpr const char* kAction = "create a communicator";
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t communicator = nullptr;
  TROUPE_RETURN_IF_ERROR(Call(kAction, [&] {
    const ncclResult_t result = ncclCommInitRankConfig(&communicator, size, id, member, &config);
    const std::scoped_lock lock(mutex_);
    if (communicator != nullptr) live_.push_back(communicator);
    return result;
  }));
  TROUPE_RETURN_IF_ERROR(Await(kAction, communicator));
  return communicator;
}

absl::Status CommunicatorSet::Issue(const char* action, ncclComm_t communicator,
                                    absl::FunctionRef<ncclResult_t()> calls) {
  TROUPE_RETURN_IF_ERROR(Call(action, [&] {
    if (const ncclResult_t opened = ncclGroupStart(); opened != ncclSuccess) return opened;
    const ncclResult_t queued = calls();
    const ncclResult_t started = ncclGroupEnd();
    return queued == ncclSuccess ? started : queued;
  }));
  // Until then the kernels may not be in the stream, and what the caller queues could pass them.
  return Await(action, communicator);
}

void CommunicatorSet::Destroy(ncclComm_t communicator) {
  constexpr const char* kAction = "close a communicator";
  absl::Status flushed = Call(kAction, [&] { return ncclCommFinalize(communicator); });
  if (flushed.ok()) flushed = Await(kAction, communicator);
  Call(kAction, [&] {
    {
      const std::scoped_lock lock(mutex_);
      std::erase(live_, communicator);
    }
    return flushed.ok() ? ncclCommDestroy(communicator) : ncclCommAbort(communicator);
  }).IgnoreError();
}

void CommunicatorSet::Abort(const absl::Status& reason) {
  {
    const std::scoped_lock lock(mutex_);
    if (!abort_status_.ok()) return;
    abort_status_ = absl::AbortedError(reason.message());
  }
  // No call starts from here on, and only a call changes the list.
  const std::unique_lock quiet(in_use_);
  // Each abort waits for its kernels, which may be queued behind another communicator's.
  std::vector<std::jthread> aborts;
  aborts.reserve(live_.size());
  for (ncclComm_t communicator : std::exchange(live_, {})) {
    aborts.emplace_back(ncclCommAbort, communicator);
  }
}

absl::Status CommunicatorSet::abort_status() const {
  const std::scoped_lock lock(mutex_);
  return abort_status_;
}

}  // namespace troupe
