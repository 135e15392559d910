#include "inspect/rank_arrows.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "inspect/links.h"
#include "inspect/trace_events.h"
#include "inspect/trace_file.h"

namespace troupe::inspect {
namespace {

using Json = nlohmann::json;

struct Arrival {
  Meeting meeting;
  int stream = kCompute;
  double start = 0;
  double end = 0;
  bool is_exchange = false;
  // The receivers of an exchange. Of another collective it is the group's lowest rank, which tells
  // the groups along one mesh axis apart.
  std::vector<int> ranks;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Arrival, meeting, stream, start, end, is_exchange, ranks)

using Members = std::map<int, Arrival>;  // By rank.

class ArrowWriter {
 public:
  void AddSends(const Members& members) {
    for (const auto& sender : members) {
      for (const int rank : sender.second.ranks) {
        const auto receiver = members.find(rank);
        if (receiver != members.end()) Add("send", sender, *receiver);
      }
    }
  }

  void AddLastArrival(const Members& members) {
    const auto last =
        std::ranges::max_element(members, {}, [](const auto& each) { return each.second.start; });
    for (const auto& member : members) Add("last arrival", *last, member);
  }

  std::string Take() && { return std::move(text_); }

 private:
  // Each end binds to the span that is open at its time, and an arrow may not point backwards.
  void Add(std::string_view name, const Members::value_type& from, const Members::value_type& to) {
    const double time = std::max(from.second.start, to.second.start);
    if (from.first == to.first || time >= to.second.end) return;
    const auto add = [&](char phase, const Members::value_type& at, double when) {
      absl::StrAppend(&text_, text_.empty() ? "" : kTraceSeparator, R"({"ph":")",
                      std::string_view(&phase, 1), R"(","pid":)", at.first, R"(,"tid":)",
                      TrackOf(at.first, at.second.stream), R"(,"cat":"between ranks","name":")",
                      name, R"(","id":)", next_id_, R"(,"ts":)", FormatTimestamp(when),
                      phase == 'f' ? R"(,"bp":"e"})" : "}");
    };
    add('s', from, from.second.start);
    add('f', to, time);
    ++next_id_;
  }

  int64_t next_id_ = int64_t{1} << 40U;  // Above those of the arrows within a rank.
  std::string text_;
};

}  // namespace

std::string EncodeArrivals(const RankTimeline& rank) {
  std::vector<Arrival> arrivals;
  for (const auto& [index, meeting] : Links(rank).Collectives()) {
    const Span& span = rank.ops[index];
    const Op& op = rank.OpOf(span);
    const int lowest = op.peers.empty() ? rank.rank : std::min(rank.rank, op.peers.front());
    arrivals.push_back({meeting, rank.ActorOf(span).stream, span.start, span.end, op.is_exchange,
                        op.is_exchange ? op.receivers : std::vector{lowest}});
  }
  return Json(arrivals).dump();
}

std::string FormatArrowsBetweenRanks(std::span<const std::string> arrivals) {
  std::map<std::pair<Meeting, int>, Members> meetings;
  for (int rank = 0; rank < std::ssize(arrivals); ++rank) {
    for (const Arrival& arrival : Json::parse(arrivals[rank]).get<std::vector<Arrival>>()) {
      meetings[{arrival.meeting, arrival.is_exchange ? kNone : arrival.ranks[0]}][rank] = arrival;
    }
  }
  ArrowWriter writer;
  for (const auto& [key, members] : meetings) {
    key.second == kNone ? writer.AddSends(members) : writer.AddLastArrival(members);
  }
  return std::move(writer).Take();
}

}  // namespace troupe::inspect
