#include "comm/thread_hub.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace troupe {
namespace {

std::string Describe(const ThreadHub::Meeting& meeting, size_t member) {
  const ThreadHub::Call& call = meeting.calls[member];
  return absl::StrCat("rank ", meeting.members[member], " calls ", call.kind, " on ",
                      NameOf(call.dtype), " pieces of [", absl::StrJoin(call.counts, ", "), "]");
}

absl::Status CheckAgreement(const ThreadHub::Meeting& meeting) {
  const ThreadHub::Call& first = meeting.calls[0];
  for (size_t member = 1; member < meeting.calls.size(); ++member) {
    const ThreadHub::Call& call = meeting.calls[member];
    if (call.kind != first.kind || call.dtype != first.dtype ||
        !std::ranges::equal(call.counts, first.counts)) {
      return absl::InternalError(
          absl::StrCat(Describe(meeting, 0), ", but ", Describe(meeting, member)));
    }
  }
  return absl::OkStatus();
}

absl::Status CopyNow(const Transport::Message& receive, const void* data, int64_t bytes,
                     Stream& stream) {
  if (bytes != receive.bytes) {
    return absl::InternalError(absl::StrCat("rank ", receive.peer, " sends ", bytes,
                                            " bytes where ", receive.bytes, " are expected"));
  }
  TROUPE_RETURN_IF_ERROR(stream.Copy(receive.data, data, bytes));
  return stream.Synchronize();
}

}  // namespace

ThreadHub::Meeting& ThreadHub::MeetingOf(const Transport::Group& members) {
  const Lock lock(mutex_);
  return meetings_.try_emplace(members, Meeting{members, std::vector<Call>(members.size())})
      .first->second;
}

absl::Status ThreadHub::Meet(Meeting& meeting, int member, const Call& call,
                             absl::FunctionRef<absl::Status(std::span<const Call>)> work) {
  Lock lock(mutex_);
  // No arrival counts after an abort, so either all members get to work or none does.
  TROUPE_RETURN_IF_ERROR(aborted_);
  const int64_t members = std::ssize(meeting.members);
  const int64_t everyone = (meeting.arrivals / members + 1) * members;
  meeting.calls[member] = call;
  if (++meeting.arrivals == everyone) AnnounceChange();
  TROUPE_RETURN_IF_ERROR(WaitUnlessAborted(lock, [&] { return meeting.arrivals >= everyone; }));

  lock.unlock();
  absl::Status status = CheckAgreement(meeting);
  if (status.ok()) status = work(meeting.calls);
  lock.lock();

  if (!status.ok()) {
    meeting.failed = true;
    AbortLocked(meeting.members[member], status);
  }
  if (++meeting.departures == everyone) AnnounceChange();
  changed_.wait(lock, [&] { return meeting.departures >= everyone; });
  return status.ok() && meeting.failed ? aborted_ : status;
}

absl::Status ThreadHub::Exchange(int rank, std::span<const Transport::Message> sends,
                                 std::span<const Transport::Message> receives, Stream& stream) {
  Lock lock(mutex_);
  TROUPE_RETURN_IF_ERROR(aborted_);
  for (const Transport::Message& send : sends) {
    if (send.bytes == 0) continue;
    Offer& offer = OfferOf(rank, send.peer);
    offer.state = Offer::State::kOpen;
    offer.data = send.data;
    offer.bytes = send.bytes;
  }
  AnnounceChange();

  const auto sends_in = [&](Offer::State state) {
    return std::ranges::count(sends, state, [&](const Transport::Message& send) {
      return OfferOf(rank, send.peer).state;
    });
  };
  absl::Status status = ReceiveAll(lock, rank, receives, stream);
  if (status.ok()) {
    status =
        WaitUnlessAborted(lock, [&] { return sends_in(Offer::State::kNone) == std::ssize(sends); });
  }
  // After an abort no copy starts, but those under way still read this rank's memory.
  changed_.wait(lock, [&] { return sends_in(Offer::State::kBeingCopied) == 0; });
  return status;
}

absl::Status ThreadHub::ReceiveAll(Lock& lock, int rank,
                                   std::span<const Transport::Message> receives, Stream& stream) {
  int remaining = 0;
  for (const Transport::Message& receive : receives) {
    OfferOf(receive.peer, rank).wanted = receive.bytes > 0;
    remaining += receive.bytes > 0 ? 1 : 0;
  }
  const auto on_offer = [&](const Transport::Message& receive) {
    const Offer& offer = OfferOf(receive.peer, rank);
    return offer.wanted && offer.state == Offer::State::kOpen;
  };
  for (; remaining > 0; --remaining) {
    TROUPE_RETURN_IF_ERROR(WaitUnlessAborted(
        lock, [&] { return aborted_.ok() && std::ranges::any_of(receives, on_offer); }));
    const Transport::Message& receive = *std::ranges::find_if(receives, on_offer);
    Offer& offer = OfferOf(receive.peer, rank);
    offer.wanted = false;
    offer.state = Offer::State::kBeingCopied;

    lock.unlock();
    const absl::Status status = CopyNow(receive, offer.data, offer.bytes, stream);
    lock.lock();

    // An offer left open tells its sender that it was not delivered.
    offer.state = status.ok() ? Offer::State::kNone : Offer::State::kOpen;
    AnnounceChange();
    if (!status.ok()) {
      AbortLocked(rank, status);
      return status;
    }
  }
  return absl::OkStatus();
}

absl::Status ThreadHub::WaitUnlessAborted(Lock& lock, absl::FunctionRef<bool()> done) {
  while (!done()) {
    TROUPE_RETURN_IF_ERROR(aborted_);
    if (++stuck_ranks_ + departed_ranks_ == ranks_) {
      const std::string_view reason =
          "deadlock: every rank has finished or waits for a call that its peer does not make";
      aborted_ = absl::AbortedError(reason);
      AnnounceChange();
      return absl::InternalError(reason);
    }
    changed_.wait(lock, [&, seen = changes_] { return changes_ != seen; });
  }
  return absl::OkStatus();
}

void ThreadHub::Abort(int rank, const absl::Status& reason) {
  const Lock lock(mutex_);
  AbortLocked(rank, reason);
}

void ThreadHub::AbortLocked(int rank, const absl::Status& reason) {
  if (!aborted_.ok()) return;
  aborted_ = absl::AbortedError(absl::StrCat("rank ", rank, " failed: ", reason.message()));
  AnnounceChange();
}

void ThreadHub::Leave() {
  const Lock lock(mutex_);
  ++departed_ranks_;
  AnnounceChange();
}

void ThreadHub::AnnounceChange() {
  ++changes_;
  stuck_ranks_ = 0;
  changed_.notify_all();
}

}  // namespace troupe
