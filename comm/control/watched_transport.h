// How the control plane learns what the ranks of a process are doing.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "comm/transport.h"
#include "comm/watched.h"

namespace troupe {

// Callable from any thread.
class Activity {
 public:
  // As Watched::Attach, for one of the ranks.
  [[nodiscard]] std::shared_ptr<void> Attach(int rank, std::function<std::string()> describe);

  void NoteProgress() { progress_.fetch_add(1, std::memory_order_relaxed); }
  // Around a wait for other ranks, in `what`, which may honestly take that many seconds.
  void BeginWait(const char* what, uint32_t seconds);
  void EndWait();

  uint64_t progress() const { return progress_; }
  bool working() const { return attached_ > 0; }
  std::optional<uint32_t> waiting_seconds() const;
  // May block for as long as a rank's `describe` does. The three above never do.
  std::string Describe();

 private:
  std::atomic<uint64_t> progress_ = 0;
  std::atomic<int> attached_ = 0;
  std::atomic<const char*> waiting_in_ = nullptr;
  std::atomic<uint32_t> waiting_seconds_ = 0;
  std::mutex mutex_;
  std::map<int, std::function<std::string()>> describers_;
};

// Passes calls on to another transport, and notes them in an Activity.
class WatchedTransport final : public Transport, public Watched {
 public:
  using FailureHandler = std::function<void(const absl::Status&)>;

  // `on_failure`, if set, takes the place of the inner Abort, and hears of any call that fails.
  WatchedTransport(Transport& inner, Activity& activity, FailureHandler on_failure)
      : inner_(inner), activity_(activity), on_failure_(std::move(on_failure)) {}

  std::shared_ptr<void> Attach(std::function<std::string()> describe) override {
    return activity_.Attach(rank(), std::move(describe));
  }

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  absl::StatusOr<std::vector<GroupId>> Connect(std::span<const Group> groups,
                                               std::span<const int> peers) override;
  absl::Status AllReduce(GroupId group, const void* input, void* output, int64_t count, DType dtype,
                         Stream& stream) override;
  absl::Status ReduceScatter(GroupId group, const void* input, void* output,
                             std::span<const int64_t> counts, DType dtype, Stream& stream) override;
  absl::Status AllGather(GroupId group, const void* input, void* output,
                         std::span<const int64_t> counts, DType dtype, Stream& stream) override;
  absl::Status Exchange(std::span<const Message> sends, std::span<const Message> receives,
                        Stream& stream) override;
  void Abort(const absl::Status& reason) override;

 private:
  template <typename Call>
  absl::Status Watch(const char* what, int64_t bytes, Call call);

  Transport& inner_;
  Activity& activity_;
  const FailureHandler on_failure_;
};

}  // namespace troupe
