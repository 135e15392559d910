#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <ostream>
#include <string>
#include <vector>

#include "base/status.h"
#include "launcher/serve/serve.pb.h"

namespace troupe {

// In a job's folder.
inline constexpr const char* kLogFile = "log";
inline constexpr const char* kMetricsFile = "metrics.jsonl";

// A pool's jobs, past and to come. Every change is on disk before the call returns, so the queue
// outlives any end of the pool. Callable from any thread.
class JobQueue {
 public:
  static constexpr int kMostWaiting = 1000;

  // Between the queue and the job that runs. StartNext clears both.
  struct Running {
    std::atomic<bool> stop = false;
    std::atomic<bool> stepping = false;  // Set by the job, once its files are open.
  };

  // Makes the folder if need be, and holds it against other pools. A job that was running goes back
  // into the queue, unless the pool has now died under it more than `retries` times. `news` gets a
  // line for each change.
  static absl::StatusOr<std::unique_ptr<JobQueue>> Open(const std::filesystem::path& folder,
                                                        int retries, std::ostream& news);
  ~JobQueue();

  absl::StatusOr<proto::JobRecord> Add(const proto::Submission& submission);
  // A running job is only asked to stop.
  absl::StatusOr<proto::JobRecord> Cancel(int64_t id);
  absl::StatusOr<proto::JobRecord> Find(int64_t id) const;
  std::vector<proto::JobRecord> List() const;
  std::filesystem::path FolderOf(int64_t id) const;

  // Starts the oldest job that waits. The result has no id if there is none, or while the pool's
  // disk takes no more.
  proto::Assignment StartNext();
  // A job goes back into the queue if it stopped early without being cancelled, or if it failed
  // because the pool's disk is full, as every job after it would.
  void Finish(int64_t id, const absl::Status& result);
  Running& running() { return running_; }

 private:
  JobQueue(std::filesystem::path folder, std::ostream& news)
      : folder_(std::move(folder)), news_(news) {}

  absl::Status Lock();
  absl::Status Load(int retries);
  absl::Status Start(proto::JobRecord record);
  absl::Status StoreLastId() const;
  void WaitForDisk(const proto::JobRecord& record, const absl::Status& cause);
  absl::Status Store(const proto::JobRecord& record);
  void Settle(proto::JobRecord record, proto::JobRecord::State state, std::string_view detail);

  const std::filesystem::path folder_;
  std::ostream& news_;
  int lock_ = -1;
  Running running_;

  mutable std::mutex mutex_;
  std::map<int64_t, proto::JobRecord> records_;
  int64_t last_id_ = 0;
  std::chrono::steady_clock::time_point paused_until_;
  std::chrono::seconds pause_{0};  // It grows for as long as the disk stays full.
};

bool HasEnded(const proto::JobRecord& record);
// As in "running".
std::string StateOf(const proto::JobRecord& record);

// At most `most` bytes of a file, from `offset` on.
absl::StatusOr<std::string> ReadPart(const std::filesystem::path& path, int64_t offset,
                                     size_t most);

}  // namespace troupe
