#include "inspect/document.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/byte_size.h"
#include "base/nearest.h"
#include "inspect/units.h"

namespace troupe::inspect {
namespace {

std::string Counted(int64_t count, std::string_view one, std::string_view many) {
  return absl::StrCat(count, " ", count == 1 ? one : many);
}

std::string Summarize(const Report& report) {
  if (report.steps == 0) return "The trace holds no whole step.";
  std::string text = absl::StrCat(FormatTime(report.step_ms), " a step on ",
                                  Counted(std::ssize(report.ranks), "rank", "ranks"), " (",
                                  report.ranks[0].device, ")");
  if (report.stages > 1) absl::StrAppend(&text, ", ", report.stages, " stages");
  if (report.stages > 1 || report.micro_batches > 1) {
    absl::StrAppend(&text, ", ", Counted(report.micro_batches, "micro-batch", "micro-batches"));
  }
  if (!report.schedule.empty()) absl::StrAppend(&text, ", schedule ", report.schedule);
  absl::StrAppend(&text, ". Figures are for one step",
                  report.steps == 1 ? absl::StrCat(": step ", report.first_step)
                                    : absl::StrCat(", as the mean of steps ", report.first_step,
                                                   " to ", report.last_step),
                  ".");
  if (report.between_steps_ms > report.step_ms) {
    absl::StrAppend(&text, " Another ", FormatTime(report.between_steps_ms),
                    " passed between steps.");
  }
  if (report.clock_error_ms > 0) {
    absl::StrAppend(&text, " Clocks agree within ", FormatTime(report.clock_error_ms), ".");
  }
  return text;
}

// The first entry for each key. Ranks that do the same work would otherwise fill a table.
template <typename Entry, typename Key>
std::vector<Entry> FirstOfEach(std::vector<Entry> entries, Key key) {
  std::set<std::string> seen;
  std::erase_if(entries, [&](const Entry& entry) { return !seen.insert(key(entry)).second; });
  return entries;
}

std::vector<ActorReport> WorstActors(const Report& report,
                                     const std::function<double(const ActorReport&)>& cost) {
  std::vector<ActorReport> actors = report.actors;
  std::erase_if(actors, [&](const ActorReport& actor) { return cost(actor) < 0.0005; });
  std::ranges::stable_sort(actors, std::greater(), cost);
  return FirstOfEach(std::move(actors),
                     [](const ActorReport& actor) { return actor.role + actor.name; });
}

Table StepTable(const Report& report) {
  Table table{"Where the step goes",
              "A wait counts for its first cause, on whichever rank. 'Late peers' is the part of "
              "communication in which another rank was still computing.",
              {">rank", ">stage", ">step", ">compute", ">communication", ">data", ">bubble",
               ">late peers"}};
  table.is_ranking = false;
  for (const RankReport& rank : report.ranks) {
    const StepParts& parts = rank.mean;
    const auto part = [&](double milliseconds) {
      return absl::StrFormat("%s %4s", FormatTime(milliseconds),
                             FormatShare(milliseconds, parts.step_ms));
    };
    table.rows.push_back({absl::StrCat(rank.rank), absl::StrCat(rank.stage),
                          FormatTime(parts.step_ms), part(parts.compute_ms),
                          part(parts.communication_ms), part(parts.data_ms), part(parts.bubble_ms),
                          FormatTime(parts.late_peer_ms)});
  }
  return table;
}

std::string DescribeRoute(const Report& report) {
  std::vector<std::pair<int, double>> stays;
  for (const PathEntry& entry : report.critical_path) {
    if (stays.empty() || stays.back().first != entry.rank) stays.emplace_back(entry.rank, 0);
    stays.back().second += entry.duration_ms;
  }
  constexpr size_t kMostStays = 12;
  std::vector<std::string> words;
  for (size_t index = 0; index < std::min(stays.size(), kMostStays); ++index) {
    words.push_back(
        absl::StrCat("rank ", stays[index].first, " (", FormatTime(stays[index].second), ")"));
  }
  if (stays.size() > kMostStays) words.push_back(absl::StrCat(stays.size() - kMostStays, " more"));
  return absl::StrCat("In step ", report.critical_step, " it runs through ",
                      absl::StrJoin(words, " > "), ".");
}

Table CriticalTable(const Report& report) {
  Table table{"Critical path",
              DescribeRoute(report),
              {">on the path", ">share", ">rank", "stream", "actor"}};
  std::vector<ActorReport> actors = report.actors;
  std::ranges::stable_sort(actors, std::greater(), &ActorReport::critical_ms);
  for (const ActorReport& actor : actors) {
    if (actor.critical_ms < 0.0005) break;
    table.rows.push_back({FormatTime(actor.critical_ms),
                          FormatShare(actor.critical_ms, report.step_ms), absl::StrCat(actor.rank),
                          actor.stream, actor.name});
  }
  return table;
}

Table ActorTable(std::string title, std::string note, const std::vector<ActorReport>& actors) {
  Table table{std::move(title),
              std::move(note),
              {">busy", ">firings", ">arithmetic", ">memory", ">rank", "role", "actor"}};
  for (const ActorReport& actor : actors) {
    table.rows.push_back({FormatTime(actor.busy_ms), absl::StrCat(actor.firings),
                          FormatRate(actor.flops_per_second, "FLOP"),
                          FormatRate(actor.bytes_per_second, "B"), absl::StrCat(actor.rank),
                          actor.role, actor.name});
  }
  return table;
}

Table OpTable(std::string title, const std::vector<OpReport>& ops) {
  Table table{std::move(title),
              ops.empty() ? "Run with --trace_ops to time each op." : "",
              {">busy", ">calls", ">arithmetic", ">memory", ">rank", "kind", "op"}};
  const auto key = [](const OpReport& op) { return absl::StrCat(op.kind, " ", op.name); };
  for (const OpReport& op : FirstOfEach(ops, key)) {
    table.rows.push_back(
        {FormatTime(op.busy_ms), absl::StrCat(op.calls), FormatRate(op.flops_per_second, "FLOP"),
         FormatRate(op.bytes_per_second, "B"), absl::StrCat(op.rank), op.kind, op.name});
  }
  return table;
}

Table KindTable(const Report& report) {
  std::map<std::string, OpReport> kinds;
  double all = 0;
  for (const OpReport& op : report.ops) {
    OpReport& total = kinds[op.kind];
    total.kind = op.kind;
    total.busy_ms += op.busy_ms;
    total.flops_per_second += op.flops_per_second * op.busy_ms;
    total.bytes_per_second += op.bytes_per_second * op.busy_ms;
    all += op.busy_ms;
  }
  std::multimap<double, OpReport, std::greater<>> by_time;
  for (const auto& [kind, total] : kinds) by_time.emplace(total.busy_ms, total);
  Table table{"Ops by kind", "", {">on all ranks", ">share", ">arithmetic", ">memory", "kind"}};
  for (const auto& [busy_ms, total] : by_time) {
    if (busy_ms <= 0) break;
    table.rows.push_back({FormatTime(busy_ms), FormatShare(busy_ms, all),
                          FormatRate(total.flops_per_second / busy_ms, "FLOP"),
                          FormatRate(total.bytes_per_second / busy_ms, "B"), total.kind});
  }
  return table;
}

std::string NameRegister(const RegisterWait& wait) {
  return absl::StrCat(wait.is_output ? "output '" : "input '", wait.name, "' (",
                      Counted(wait.slots, "slot", "slots"), ")");
}

Table WaitTable(const Report& report) {
  Table table{"Waits",
              "The actor was next on its stream, but starved of input or blocked on output. The "
              "compute stream comes first: the others are meant to wait for it.",
              {">starved", ">blocked", ">rank", "stream", "actor", "register to blame"}};
  const auto waited = [](const ActorReport& actor) { return actor.starved_ms + actor.blocked_ms; };
  std::vector<ActorReport> actors = WorstActors(report, waited);
  std::ranges::stable_partition(
      actors, [](const ActorReport& actor) { return actor.stream == kStreamNames[kCompute]; });
  for (const ActorReport& actor : actors) {
    table.rows.push_back({FormatTime(actor.starved_ms), FormatTime(actor.blocked_ms),
                          absl::StrCat(actor.rank), actor.stream, actor.name,
                          NameRegister(actor.waits[0])});
  }
  return table;
}

Table CollectiveTable(const Report& report) {
  Table table{"Collectives",
              "",
              {">bytes", ">calls", ">waiting", ">transfer", ">rate", ">rank", "kind", "cause"}};
  std::map<std::string, std::map<int, double>> bytes;
  for (const CollectiveReport& entry : report.collectives) {
    bytes[entry.kind][entry.rank] += entry.bytes;
  }
  std::vector<std::string> totals;
  for (const auto& [kind, ranks] : bytes) {
    double most = 0;
    for (const auto& [rank, total] : ranks) most = std::max(most, total);
    totals.push_back(absl::StrCat(kind, " ", FormatBytes(std::llround(most))));
  }
  if (!totals.empty()) table.note = absl::StrCat("On a rank: ", absl::StrJoin(totals, ", "), ".");
  const auto key = [](const CollectiveReport& entry) { return entry.kind + entry.cause; };
  for (const CollectiveReport& entry : FirstOfEach(report.collectives, key)) {
    const double rate = entry.transfer_ms > 0 ? entry.bytes / entry.transfer_ms * 1000 : 0;
    table.rows.push_back({FormatBytes(std::llround(entry.bytes)), absl::StrCat(entry.calls),
                          FormatTime(entry.waiting_ms), FormatTime(entry.transfer_ms),
                          FormatRate(rate, "B"), absl::StrCat(entry.rank), entry.kind,
                          entry.cause});
  }
  return table;
}

Table GradientTable(const Report& report) {
  Table table{"Gradients", "", {">synchronisations", "by", "variable"}};
  std::map<double, int64_t> counts;
  for (const GradientReport& gradient : report.gradients) {
    ++counts[gradient.synchronizations];
    table.rows.push_back({absl::StrCat(gradient.synchronizations),
                          absl::StrJoin(gradient.kinds, ", "), gradient.name});
  }
  for (const auto& [times, count] : counts) {
    absl::StrAppend(&table.note, table.note.empty() ? "" : " ",
                    Counted(count, "gradient is", "gradients are"), " synchronised ",
                    times == 1 ? "once" : absl::StrCat(times, " times"), " a step.");
  }
  return table;
}

}  // namespace

Document DescribeRun(std::string_view name, const Report& report) {
  Document document{std::string(name), Summarize(report), report.findings};
  if (report.steps == 0) return document;
  if (document.verdict.empty()) {
    const StepParts& parts = report.ranks[0].mean;
    document.verdict.push_back(
        {.text =
             absl::StrCat("No bottleneck stands out. Rank ", report.ranks[0].rank, " computes for ",
                          FormatShare(parts.compute_ms, parts.step_ms), " of each step.")});
  }
  document.tables = {
      StepTable(report),
      CriticalTable(report),
      ActorTable(
          "Costliest actors",
          "Each on the rank where it costs most. A move's time includes waiting for its peers.",
          WorstActors(report, &ActorReport::busy_ms)),
      OpTable("Costliest ops", report.ops),
      KindTable(report),
      WaitTable(report),
      CollectiveTable(report),
      GradientTable(report)};
  std::erase_if(document.tables,
                [](const Table& table) { return table.rows.empty() && table.note.empty(); });
  return document;
}

absl::Status KeepActors(std::string_view name, Report& report) {
  const std::function<bool(const ActorReport&)> tests[] = {
      [&](const ActorReport& actor) { return actor.name == name; },
      [&](const ActorReport& actor) { return std::ranges::count(actor.ops, name) > 0; },
      [&](const ActorReport& actor) { return absl::StrContains(actor.name, name); }};
  for (const auto& matches : tests) {
    if (std::ranges::none_of(report.actors, matches)) continue;
    std::erase_if(report.actors, std::not_fn(matches));
    std::erase_if(report.ops, [&](const OpReport& op) {
      return std::ranges::none_of(report.actors, [&](const ActorReport& actor) {
        return actor.rank == op.rank && actor.name == op.actor;
      });
    });
    return absl::OkStatus();
  }
  std::vector<std::string> names;
  for (const ActorReport& actor : report.actors) {
    names.push_back(actor.name);
    names.insert(names.end(), actor.ops.begin(), actor.ops.end());
  }
  return Refusal("the trace's whole steps have no actor or op '", name, "'",
                 SuggestNearest(name, names));
}

Document DescribeActors(std::string_view name, const Report& report) {
  Table waits{"Waits", "", {">wait", ">rank", "actor", "was", "register"}};
  Table members{"Ops in order", "", {"actor", "op"}};
  for (const ActorReport& actor : report.actors) {
    for (const RegisterWait& wait : actor.waits) {
      waits.rows.push_back({FormatTime(wait.wait_ms), absl::StrCat(actor.rank), actor.name,
                            wait.is_output ? "blocked on" : "starved of", NameRegister(wait)});
    }
  }
  if (waits.rows.empty()) waits.note = "None: its registers were ready whenever its turn came.";
  for (const ActorReport& actor :
       FirstOfEach(report.actors, [](const ActorReport& entry) { return entry.name; })) {
    for (const std::string& op : actor.ops) members.rows.push_back({actor.name, op});
  }
  return {std::string(name),
          Summarize(report),
          {},
          {ActorTable("Actors", "", report.actors), std::move(waits),
           report.ops.empty() ? std::move(members) : OpTable("Ops", report.ops)}};
}

}  // namespace troupe::inspect
