#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "comm/transport.h"

namespace troupe {

// Where ranks that are threads of one process meet to use each other's buffers.
//
// No call returns while a peer may still touch the caller's memory, not even after an abort. Any
// error aborts the hub, since the peers could not go on anyway.
class ThreadHub {
 public:
  // One member's side of a collective.
  struct Call {
    std::string_view kind;
    const void* input = nullptr;
    void* output = nullptr;
    std::span<const int64_t> counts;
    DType dtype = DType::kF32;
  };

  struct Meeting {
    Transport::Group members;
    std::vector<Call> calls;
    // Totals over all collectives so far, which make a pair of reusable barriers.
    int64_t arrivals = 0;
    int64_t departures = 0;
    bool failed = false;
  };

  explicit ThreadHub(int ranks) : ranks_(ranks), offers_(static_cast<size_t>(ranks) * ranks) {}

  int ranks() const { return ranks_; }
  Meeting& MeetingOf(const Transport::Group& members);

  // Waits for all members, checks that their calls agree, runs `work` on those calls, and waits for
  // all members to have done so.
  absl::Status Meet(Meeting& meeting, int member, const Call& call,
                    absl::FunctionRef<absl::Status(std::span<const Call>)> work);
  // Lends the sends to their peers, and copies each receive on `stream` as soon as it is on offer.
  absl::Status Exchange(int rank, std::span<const Transport::Message> sends,
                        std::span<const Transport::Message> receives, Stream& stream);

  void Abort(int rank, const absl::Status& reason);
  // A rank will make no more calls.
  void Leave();

 private:
  // What one rank is sending to another.
  struct Offer {
    enum class State : uint8_t { kNone, kOpen, kBeingCopied };
    State state = State::kNone;
    const void* data = nullptr;
    int64_t bytes = 0;
    // Whether the receiver's current exchange still needs it.
    bool wanted = false;
  };
  using Lock = std::unique_lock<std::mutex>;

  // These need the mutex held.
  Offer& OfferOf(int sender, int receiver) { return offers_[sender * ranks_ + receiver]; }
  absl::Status ReceiveAll(Lock& lock, int rank, std::span<const Transport::Message> receives,
                          Stream& stream);
  absl::Status WaitUnlessAborted(Lock& lock, absl::FunctionRef<bool()> done);
  void AbortLocked(int rank, const absl::Status& reason);
  void AnnounceChange();

  const int ranks_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Transport::Group, Meeting> meetings_;
  std::vector<Offer> offers_;
  absl::Status aborted_;

  // When every rank has either left or found that the latest change does not help it, none can ever
  // go on.
  int64_t changes_ = 0;
  int stuck_ranks_ = 0;
  int departed_ranks_ = 0;
};

}  // namespace troupe
