#include "comm/thread_transport.h"

#include <algorithm>
#include <utility>

#include "comm/argument_checks.h"
#include "comm/pieces.h"
#include "comm/thread_hub.h"

namespace troupe {
namespace {

// In a reduction, member i alone reads and writes piece i of anyone's buffer. That shares out the
// work, and makes it safe in place.
class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<ThreadHub> hub, int rank)
      : hub_(std::move(hub)), rank_(rank), terms_(size()), even_counts_(size()) {}
  ~ThreadTransport() override { hub_->Leave(); }

  int rank() const override { return rank_; }
  int size() const override { return hub_->ranks(); }

  absl::StatusOr<std::vector<GroupId>> Connect(std::span<const Group> groups,
                                               std::span<const int> peers) override {
    TROUPE_RETURN_IF_ERROR(CheckConnect(*this, groups, peers));
    std::vector<GroupId> ids;
    for (const Group& group : groups) {
      ThreadHub::Meeting* meeting = &hub_->MeetingOf(group);
      const auto known = std::ranges::find(seats_, meeting, &Seat::meeting);
      ids.push_back(static_cast<GroupId>(known - seats_.begin()));
      if (known == seats_.end()) {
        seats_.push_back(
            {meeting, static_cast<int>(std::ranges::find(group, rank_) - group.begin())});
      }
    }
    return ids;
  }

  absl::Status AllReduce(GroupId group, const void* input, void* output, int64_t count, DType dtype,
                         Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(CheckGroupId(group, seats_.size()));
    const auto counts = std::span(even_counts_).first(seats_[group].meeting->members.size());
    TROUPE_RETURN_IF_ERROR(CheckCounts({&count, 1}, 1));
    SplitEvenly(count, counts);
    const auto work = [&](Calls calls, int member) {
      const int64_t first = Total(counts.first(member));
      void* total = ElementAt(output, first, dtype);
      TROUPE_RETURN_IF_ERROR(SumPiece(calls, member, total, stream));
      for (int other = 0; other < std::ssize(calls); ++other) {
        if (other == member || counts[member] == 0) continue;
        TROUPE_RETURN_IF_ERROR(stream.Copy(ElementAt(calls[other].output, first, dtype), total,
                                           counts[member] * SizeOf(dtype)));
      }
      return absl::OkStatus();
    };
    return Collective(group, {"all-reduce", input, output, counts, dtype}, stream, work);
  }

  absl::Status ReduceScatter(GroupId group, const void* input, void* output,
                             std::span<const int64_t> counts, DType dtype,
                             Stream& stream) override {
    return Collective(
        group, {"reduce-scatter", input, output, counts, dtype}, stream,
        [&](Calls calls, int member) { return SumPiece(calls, member, output, stream); });
  }

  absl::Status AllGather(GroupId group, const void* input, void* output,
                         std::span<const int64_t> counts, DType dtype, Stream& stream) override {
    const auto work = [&](Calls calls, int /*member*/) {
      int64_t first = 0;
      for (size_t giver = 0; giver < calls.size(); first += counts[giver++]) {
        void* place = ElementAt(output, first, dtype);
        if (place == calls[giver].input || counts[giver] == 0) continue;
        TROUPE_RETURN_IF_ERROR(
            stream.Copy(place, calls[giver].input, counts[giver] * SizeOf(dtype)));
      }
      return absl::OkStatus();
    };
    return Collective(group, {"all-gather", input, output, counts, dtype}, stream, work);
  }

  absl::Status Exchange(std::span<const Message> sends, std::span<const Message> receives,
                        Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(CheckMessages(*this, sends));
    TROUPE_RETURN_IF_ERROR(CheckMessages(*this, receives));
    TROUPE_RETURN_IF_ERROR(stream.Synchronize());
    return hub_->Exchange(rank_, sends, receives, stream);
  }

  void Abort(const absl::Status& reason) override { hub_->Abort(rank_, reason); }

 private:
  using Calls = std::span<const ThreadHub::Call>;

  // This rank's place in a group.
  struct Seat {
    ThreadHub::Meeting* meeting = nullptr;
    int member = 0;
  };

  // The peers' streams know nothing of this one, so it must be idle on the way in and out.
  absl::Status Collective(GroupId group, const ThreadHub::Call& call, Stream& stream,
                          absl::FunctionRef<absl::Status(Calls, int member)> work) {
    TROUPE_RETURN_IF_ERROR(CheckGroupId(group, seats_.size()));
    const Seat& seat = seats_[group];
    TROUPE_RETURN_IF_ERROR(CheckCounts(call.counts, seat.meeting->members.size()));
    TROUPE_RETURN_IF_ERROR(stream.Synchronize());
    return hub_->Meet(*seat.meeting, seat.member, call, [&](Calls calls) {
      absl::Status status = work(calls, seat.member);
      status.Update(stream.Synchronize());
      return status;
    });
  }

  absl::Status SumPiece(Calls calls, int piece, void* total, Stream& stream) {
    const ThreadHub::Call& call = calls[piece];
    if (call.counts[piece] == 0) return absl::OkStatus();
    const int64_t first = Total(call.counts.first(piece));
    for (size_t member = 0; member < calls.size(); ++member) {
      terms_[member] = ElementAt(calls[member].input, first, call.dtype);
    }
    return stream.Sum(total, std::span(terms_).first(calls.size()), call.counts[piece], call.dtype);
  }

  const std::shared_ptr<ThreadHub> hub_;
  const int rank_;
  std::vector<Seat> seats_;
  // Room for the largest group, so that no call allocates.
  std::vector<const void*> terms_;
  std::vector<int64_t> even_counts_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> NewThreadTransports(int ranks) {
  const auto hub = std::make_shared<ThreadHub>(ranks);
  std::vector<std::unique_ptr<Transport>> transports;
  transports.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    transports.push_back(std::make_unique<ThreadTransport>(hub, rank));
  }
  return transports;
}

}  // namespace troupe
