// The two ends of a connection to a pool.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "base/status.h"
#include "comm/control/switchboard.h"
#include "launcher/serve/job_queue.h"
#include "launcher/serve/serve.pb.h"

namespace troupe {

inline constexpr size_t kLargestSubmittedJob = size_t{64} << 20U;
inline constexpr Switchboard::Limits kPoolLimits = {
    .message_bytes = kLargestSubmittedJob + (size_t{1} << 20U),
    .idle = std::chrono::seconds(60),
    .lines = 256,
    .drops_quietest = true};

// Nothing, if the bytes are not a request.
std::optional<proto::Reply> Answer(JobQueue& queue, std::string_view request);

// Answers the callers of a switchboard on a thread of its own, so that a running job delays no one.
class PoolServer {
 public:
  // Once `closing` is set, the running job is told to stop.
  PoolServer(std::unique_ptr<Switchboard> board, JobQueue& queue, const std::atomic<bool>& closing);

 private:
  std::unique_ptr<Switchboard> board_;
  std::jthread thread_;
};

class PoolClient {
 public:
  static absl::StatusOr<PoolClient> Connect(const Address& address, std::string token);

  // Gives the pool's error as its own, and kUnavailable if the pool has gone.
  absl::StatusOr<proto::Reply> Ask(const proto::Request& request);

 private:
  absl::Status Dial();
  absl::StatusOr<std::string> Exchange(const proto::Request& request);

  Address address_;
  std::string token_;
  std::unique_ptr<Switchboard> board_;
  Switchboard::Line line_ = 0;
};

}  // namespace troupe
