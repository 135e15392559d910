// Works out which firing waited for which.
//
// Slots are used in rotation, so the plan alone says whose message each firing needs, and a message
// leaves when its sender's firing ends. A run therefore records only starts and ends, and the
// result also holds for a GPU, whose host sees messages long before the device does.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "inspect/timeline.h"

namespace troupe::inspect {

// Firings and ops are indices into their rank's lists.
struct Message {
  int from = kNone;
  int to = kNone;
  int register_index = kNone;
  bool releases = false;  // A consumer frees a slot. Otherwise the producer has filled one.
};

struct FiringLinks {
  int previous = kNone;  // On the same thread, which may serve several streams.
  Message last_message;  // The one that let it fire. From kNone if the trace lacks them all.
  std::vector<int> ops;
};

// From a producer's start until the end of the last consumer, if that is in the trace.
struct SlotUse {
  int register_index = 0;
  double start = 0;
  std::optional<double> end;
};

// Puts a rank's spans in the order in which they started.
void SortSpans(RankTimeline& rank);

// Names one run of a collective, alike on all its ranks: its id, its step, its micro-batch and, in
// a loop, its iteration.
using Meeting = std::tuple<std::string, int64_t, int64_t, int>;

class Links {
 public:
  explicit Links(const RankTimeline& rank);

  const FiringLinks& Of(int firing) const { return firings_[firing]; }
  // kNone for an op whose firing is not in the trace.
  int FiringOf(const Span& op) const;
  // When the firing's registers allowed it, if the trace tells.
  std::optional<double> ReadyTime(int firing) const;

  // Those that the firing needed, and that are in the trace.
  std::vector<Message> MessagesTo(int firing) const;
  std::vector<SlotUse> SlotUses() const;
  // Every op that is a collective, with its meeting.
  std::vector<std::pair<int, Meeting>> Collectives() const;

 private:
  // Firings and slots' contents ("pieces") are numbered through all steps.
  int64_t NumberOf(const Span& span) const;
  int64_t FiringsPerPiece(int actor, int register_index) const;
  std::optional<int64_t> PieceTaken(const Span& firing, int register_index) const;
  int FiringThatLeaves(int actor, int register_index, int64_t piece) const;
  int Find(int actor, int64_t number) const;

  const RankTimeline& rank_;
  std::vector<std::vector<int>> producers_;  // By register.
  std::vector<std::vector<int>> consumers_;
  std::vector<std::map<int64_t, int>> by_number_;  // By actor.
  std::vector<FiringLinks> firings_;
};

}  // namespace troupe::inspect
