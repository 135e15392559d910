#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "comm/nccl/communicator_set.h"

namespace troupe {

// When a link fails under a running collective, NCCL only notes the error, and the kernel waits for
// ever. Both hosts may be alive, so heartbeats show nothing. This thread reads those notes.
class LinkWatch {
 public:
  // `on_failure` is called at most once, on the watch's thread.
  LinkWatch(CommunicatorSet& communicators, std::function<void(const absl::Status&)> on_failure);

  // The communicator outlives the watch. `action` completes "NCCL cannot ..." in the report.
  void Add(ncclComm_t communicator, std::string action);

 private:
  absl::Status Watch(const std::stop_token& stop);

  CommunicatorSet& communicators_;
  std::mutex mutex_;
  std::condition_variable_any stopped_;
  std::vector<std::pair<ncclComm_t, std::string>> watched_;
  std::jthread thread_;
};

}  // namespace troupe
