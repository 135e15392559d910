#include "inspect/causes.h"

#include <algorithm>
#include <map>

namespace troupe::inspect {
namespace {

Leg::Kind KindOf(const Actor& actor) {
  if (actor.loads()) return Leg::Kind::kData;
  return actor.stream == kCompute ? Leg::Kind::kCompute : Leg::Kind::kCommunication;
}

}  // namespace

Causes::Causes(const Timeline& timeline) : timeline_(timeline) {
  for (const RankTimeline& rank : timeline) {
    links_.emplace_back(rank);
    late_peers_.emplace_back(rank.ops.size());
  }
  MatchCollectives();
}

void Causes::MatchCollectives() {
  std::map<Meeting, std::vector<OpAddress>> meetings;
  for (int rank = 0; rank < timeline_.size(); ++rank) {
    for (const auto& [op, meeting] : links_[rank].Collectives())
      meetings[meeting].push_back({rank, op});
  }
  for (const auto& [key, members] : meetings) {
    for (const auto [rank, op] : members) {
      const Span& span = timeline_[rank].ops[op];
      const std::vector<int>& peers = timeline_[rank].OpOf(span).peers;
      for (const OpAddress other : members) {
        // A small send may be over before its receiver comes, and then has not waited for it.
        const double arrival = timeline_[other.rank].ops[other.op].start;
        if (TransferStart(rank, op) < arrival && arrival < span.end &&
            std::ranges::binary_search(peers, timeline_[other.rank].rank)) {
          late_peers_[rank][op] = other;
        }
      }
    }
  }
}

double Causes::TransferStart(int rank, int op) const {
  const OpAddress late = late_peers_[rank][op];
  return (late.rank == kNone ? timeline_[rank].ops[op] : timeline_[late.rank].ops[late.op]).start;
}

int Causes::Predecessor(int rank, int firing) const {
  const FiringLinks& links = links_[rank].Of(firing);
  const int sender = links.last_message.from;
  if (sender == kNone || links.previous == kNone) return std::max(sender, links.previous);
  const std::vector<Span>& firings = timeline_[rank].firings;
  return firings[sender].end > firings[links.previous].end ? sender : links.previous;
}

void Causes::Follow(int rank, int firing, double start, double end,
                    const std::function<void(const Leg&)>& visit) const {
  const auto go_back_to = [&](double time, Leg::Kind kind) {
    time = std::max(time, start);
    if (time >= end) return;
    visit({rank, firing, kind, time, end});
    end = time;
  };
  while (end > start) {
    const RankTimeline& here = timeline_[rank];
    const Leg::Kind kind = KindOf(here.ActorOf(here.firings[firing]));
    const std::vector<int>& ops = links_[rank].Of(firing).ops;
    auto op = std::ranges::lower_bound(ops, end, {}, [&](int at) { return here.ops[at].start; });
    OpAddress late;
    while (op != ops.begin() && late.rank == kNone && end > start) {
      const Span& span = here.ops[*--op];
      if (!here.OpOf(span).is_collective()) continue;
      go_back_to(span.end, kind);
      if (TransferStart(rank, *op) < end) late = late_peers_[rank][*op];
      go_back_to(late.rank == kNone ? span.start : TransferStart(rank, *op),
                 Leg::Kind::kCommunication);
    }
    if (late.rank != kNone) {
      rank = late.rank;
      firing = links_[rank].FiringOf(timeline_[rank].ops[late.op]);
      continue;
    }
    go_back_to(here.firings[firing].start, kind);
    const int before = Predecessor(rank, firing);
    if (before == kNone) return go_back_to(start, kind);
    // The time that a thread takes to wake is a price of loading or communicating apart.
    const Span& earlier = here.firings[before];
    go_back_to(earlier.end, std::max(kind, KindOf(here.ActorOf(earlier))));
    firing = before;
  }
}

}  // namespace troupe::inspect
