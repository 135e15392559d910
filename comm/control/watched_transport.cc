#include "comm/control/watched_transport.h"

#include <utility>

#include "absl/strings/str_split.h"
#include "comm/pieces.h"

namespace troupe {
namespace {

// A call that is merely slow must not pass for a stuck one, so these are generous.
constexpr int64_t kSlowestBytesPerSecond = 10'000'000;
constexpr int64_t kSlowestStartSeconds = 2;

}  // namespace

std::shared_ptr<void> Activity::Attach(int rank, std::function<std::string()> describe) {
  const std::scoped_lock lock(mutex_);
  describers_[rank] = std::move(describe);
  ++attached_;
  return {nullptr, [this, rank](void* /*nothing*/) {
            const std::scoped_lock inner(mutex_);
            describers_.erase(rank);
            --attached_;
          }};
}

void Activity::BeginWait(const char* what, uint32_t seconds) {
  waiting_seconds_ = seconds;
  waiting_in_ = what;
}

void Activity::EndWait() {
  waiting_in_ = nullptr;
  NoteProgress();
}

std::optional<uint32_t> Activity::waiting_seconds() const {
  return waiting_in_ != nullptr ? std::optional(waiting_seconds_.load()) : std::nullopt;
}

std::string Activity::Describe() {
  const std::scoped_lock lock(mutex_);
  const bool several = describers_.size() > 1;
  std::string text;
  for (const auto& [rank, describe] : describers_) {
    for (const std::string_view line : absl::StrSplit(describe(), '\n', absl::SkipEmpty())) {
      absl::StrAppend(&text, several ? absl::StrCat("rank ", rank, ": ") : "", line, "\n");
    }
  }
  if (const char* what = waiting_in_; what != nullptr && !several) {
    absl::StrAppend(&text, "waits for other ranks in ", what, "\n");
  }
  if (!text.empty()) return text;
  return describers_.empty() ? "runs no job" : "runs no actor: it compiles, or uses a file";
}

template <typename Call>
absl::Status WatchedTransport::Watch(const char* what, int64_t bytes, Call call) {
  activity_.BeginWait(what, kSlowestStartSeconds + bytes / kSlowestBytesPerSecond);
  absl::Status status = call();
  activity_.EndWait();
  if (!status.ok() && on_failure_) on_failure_(Annotate(status, what));
  return status;
}

absl::StatusOr<std::vector<Transport::GroupId>> WatchedTransport::Connect(
    std::span<const Group> groups, std::span<const int> peers) {
  absl::StatusOr<std::vector<GroupId>> ids;
  TROUPE_RETURN_IF_ERROR(
      Watch("making groups", 0, [&] { return (ids = inner_.Connect(groups, peers)).status(); }));
  return ids;
}

absl::Status WatchedTransport::AllReduce(GroupId group, const void* input, void* output,
                                         int64_t count, DType dtype, Stream& stream) {
  return Watch("an all-reduce", 2 * count * SizeOf(dtype),
               [&] { return inner_.AllReduce(group, input, output, count, dtype, stream); });
}

absl::Status WatchedTransport::ReduceScatter(GroupId group, const void* input, void* output,
                                             std::span<const int64_t> counts, DType dtype,
                                             Stream& stream) {
  return Watch("a reduce-scatter", Total(counts) * SizeOf(dtype),
               [&] { return inner_.ReduceScatter(group, input, output, counts, dtype, stream); });
}

absl::Status WatchedTransport::AllGather(GroupId group, const void* input, void* output,
                                         std::span<const int64_t> counts, DType dtype,
                                         Stream& stream) {
  return Watch("an all-gather", Total(counts) * SizeOf(dtype),
               [&] { return inner_.AllGather(group, input, output, counts, dtype, stream); });
}

absl::Status WatchedTransport::Exchange(std::span<const Message> sends,
                                        std::span<const Message> receives, Stream& stream) {
  int64_t bytes = 0;
  for (const Message& message : sends) bytes += message.bytes;
  for (const Message& message : receives) bytes += message.bytes;
  return Watch("a send or receive", bytes,
               [&] { return inner_.Exchange(sends, receives, stream); });
}

void WatchedTransport::Abort(const absl::Status& reason) {
  on_failure_ ? on_failure_(reason) : inner_.Abort(reason);
}

}  // namespace troupe
