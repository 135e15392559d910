#include "comm/nccl/link_watch.h"

#include <chrono>

namespace troupe {

LinkWatch::LinkWatch(CommunicatorSet& communicators,
                     std::function<void(const absl::Status&)> on_failure)
    : communicators_(communicators),
      thread_([this, on_failure = std::move(on_failure)](const std::stop_token& stop) {
        const absl::Status status = Watch(stop);
        // Whoever aborted has given the reason.
        if (!status.ok() && !absl::IsAborted(status)) on_failure(status);
      }) {}

void LinkWatch::Add(ncclComm_t communicator, std::string action) {
  const std::scoped_lock lock(mutex_);
  watched_.emplace_back(communicator, std::move(action));
}

absl::Status LinkWatch::Watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kInterval(100);
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); })) {
    for (const auto& [communicator, action] : watched_) {
      TROUPE_RETURN_IF_ERROR(communicators_.Poll(action.c_str(), communicator).status());
    }
  }
  return absl::OkStatus();
}

}  // namespace troupe
