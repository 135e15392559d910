#include "inspect/links.h"

#include <algorithm>
#include <array>
#include <utility>

namespace troupe::inspect {

void SortSpans(RankTimeline& rank) {
  for (std::vector<Span>* spans : {&rank.firings, &rank.ops}) {
    std::ranges::stable_sort(*spans, {},
                             [](const Span& span) { return std::pair(span.start, span.end); });
  }
}

Links::Links(const RankTimeline& rank)
    : rank_(rank),
      producers_(rank.registers.size()),
      consumers_(rank.registers.size()),
      by_number_(rank.actors.size()),
      firings_(rank.firings.size()) {
  for (int actor = 0; actor < rank.actors.size(); ++actor) {
    for (const int input : rank.actors[actor].inputs) consumers_[input].push_back(actor);
    for (const int output : rank.actors[actor].outputs) producers_[output].push_back(actor);
  }
  std::array<int, kStreamNames.size()> latest;
  latest.fill(kNone);
  // A firing enters `by_number_` after its own look-ups, so links lead only to earlier firings and
  // have no cycles, whatever a file says.
  for (int index = 0; index < rank.firings.size(); ++index) {
    const Span& firing = rank.firings[index];
    FiringLinks& links = firings_[index];
    links.previous = std::exchange(latest[rank.threads[rank.ActorOf(firing).stream]], index);
    for (const Message& message : MessagesTo(index)) {
      const int last = links.last_message.from;
      if (last == kNone || rank.firings[message.from].end > rank.firings[last].end) {
        links.last_message = message;
      }
    }
    by_number_[firing.actor].emplace(NumberOf(firing), index);
  }
  for (int op = 0; op < rank.ops.size(); ++op) {
    if (const int firing = FiringOf(rank.ops[op]); firing != kNone) {
      firings_[firing].ops.push_back(op);
    }
  }
}

int Links::FiringOf(const Span& op) const { return Find(op.actor, NumberOf(op)); }

std::optional<double> Links::ReadyTime(int firing) const {
  const int sender = firings_[firing].last_message.from;
  if (sender == kNone) return std::nullopt;
  return std::min(rank_.firings[sender].end, rank_.firings[firing].start);
}

std::vector<Message> Links::MessagesTo(int firing) const {
  const Span& span = rank_.firings[firing];
  std::vector<Message> messages;
  for (const bool releases : {false, true}) {
    const Actor& actor = rank_.ActorOf(span);
    for (const int index : releases ? actor.outputs : actor.inputs) {
      const std::optional<int64_t> piece = PieceTaken(span, index);
      if (!piece) continue;
      const int64_t awaited = releases ? *piece - rank_.registers[index].slots : *piece;
      for (const int peer : releases ? consumers_[index] : producers_[index]) {
        const int from = FiringThatLeaves(peer, index, awaited);
        if (from != kNone) messages.push_back({from, firing, index, releases});
      }
    }
  }
  return messages;
}

std::vector<std::pair<int, Meeting>> Links::Collectives() const {
  std::vector<std::pair<int, Meeting>> collectives;
  for (const FiringLinks& firing : firings_) {
    std::map<int, int> iterations;
    for (const int op : firing.ops) {
      const Span& span = rank_.ops[op];
      if (!rank_.OpOf(span).is_collective()) continue;
      collectives.emplace_back(
          op, Meeting(rank_.OpOf(span).id, span.step, span.micro_batch, iterations[span.op]++));
    }
  }
  return collectives;
}

std::vector<SlotUse> Links::SlotUses() const {
  std::vector<SlotUse> uses;
  for (const Span& firing : rank_.firings) {
    for (const int index : rank_.ActorOf(firing).outputs) {
      const std::optional<int64_t> piece = PieceTaken(firing, index);
      if (!piece) continue;
      std::optional<double> end = firing.end;
      for (const int consumer : consumers_[index]) {
        const int last = FiringThatLeaves(consumer, index, *piece);
        if (last == kNone || rank_.firings[last].unfinished) end.reset();
        if (end) end = std::max(*end, rank_.firings[last].end);
      }
      uses.push_back({index, firing.start, end});
    }
  }
  return uses;
}

int64_t Links::NumberOf(const Span& span) const {
  return span.step * rank_.FiringsInAStep(rank_.ActorOf(span)) + span.micro_batch;
}

int64_t Links::FiringsPerPiece(int actor, int register_index) const {
  return rank_.registers[register_index].per_micro_batch
             ? 1
             : rank_.FiringsInAStep(rank_.actors[actor]);
}

std::optional<int64_t> Links::PieceTaken(const Span& firing, int register_index) const {
  const int64_t firings = FiringsPerPiece(firing.actor, register_index);
  if (NumberOf(firing) % firings != 0) return std::nullopt;
  return NumberOf(firing) / firings;
}

int Links::FiringThatLeaves(int actor, int register_index, int64_t piece) const {
  return Find(actor, (piece + 1) * FiringsPerPiece(actor, register_index) - 1);
}

int Links::Find(int actor, int64_t number) const {
  const auto found = by_number_[actor].find(number);
  return found == by_number_[actor].end() ? kNone : found->second;
}

}  // namespace troupe::inspect
