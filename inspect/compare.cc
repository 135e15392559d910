#include "inspect/compare.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <utility>

#include "base/byte_size.h"
#include "inspect/units.h"

namespace troupe::inspect {
namespace {

template <typename Entry>
std::vector<Change> ChangesOf(const std::vector<Entry>& before, const std::vector<Entry>& after,
                              std::string Entry::* name, double Entry::* value) {
  std::map<std::string, Change> changes;
  const auto add = [&](const std::vector<Entry>& entries, double Change::* side) {
    std::map<std::pair<std::string, int>, double> totals;
    for (const Entry& entry : entries) {
      const double total = totals[{entry.*name, entry.rank}] += entry.*value;
      Change& change = changes.try_emplace(entry.*name, entry.*name).first->second;
      change.*side = std::max(change.*side, total);
    }
  };
  add(before, &Change::before);
  add(after, &Change::after);
  std::vector<Change> sorted;
  sorted.reserve(changes.size());
  for (auto& [key, change] : changes) sorted.push_back(std::move(change));
  std::ranges::stable_sort(sorted, std::greater(), [](const Change& change) {
    return std::abs(change.after - change.before);
  });
  return sorted;
}

double MeanOverRanks(const Report& report, double StepParts::* part) {
  double total = 0;
  for (const RankReport& rank : report.ranks) total += rank.mean.*part;
  return total / static_cast<double>(report.ranks.size());
}

Table TableOf(std::string title, std::string what, const std::vector<Change>& changes,
              std::string (*format)(double)) {
  Table table{std::move(title), "", {">A", ">B", ">change", ">B / A", std::move(what)}};
  for (const auto& [name, before, after] : changes) {
    const std::string size = format(std::abs(after - before));
    const std::string_view sign = size == format(0) ? "" : after > before ? "+" : "-";
    table.rows.push_back({format(before), format(after), absl::StrCat(sign, size),
                          before > 0 && after > 0 ? FormatNumber(after / before) : "", name});
  }
  return table;
}

}  // namespace

Comparison Compare(const Report& before, const Report& after) {
  Comparison comparison;
  for (const auto& [name, part] : {std::pair("step", &StepParts::step_ms),
                                   {"compute", &StepParts::compute_ms},
                                   {"communication", &StepParts::communication_ms},
                                   {"data", &StepParts::data_ms},
                                   {"bubble", &StepParts::bubble_ms}}) {
    comparison.step_ms.push_back({name, MeanOverRanks(before, part), MeanOverRanks(after, part)});
  }
  comparison.actor_ms =
      ChangesOf(before.actors, after.actors, &ActorReport::name, &ActorReport::busy_ms);
  if (!before.ops.empty() && !after.ops.empty()) {
    comparison.op_ms = ChangesOf(before.ops, after.ops, &OpReport::name, &OpReport::busy_ms);
  }
  comparison.collective_bytes = ChangesOf(before.collectives, after.collectives,
                                          &CollectiveReport::kind, &CollectiveReport::bytes);
  return comparison;
}

Document DescribeComparison(const Comparison& comparison, const Document& before,
                            const Document& after) {
  const Change& step = comparison.step_ms[0];
  const Change& most = *std::ranges::max_element(
      comparison.step_ms.begin() + 1, comparison.step_ms.end(), {},
      [](const Change& part) { return std::abs(part.after - part.before); });
  Document document{
      absl::StrCat(before.title, " (A) and ", after.title, " (B)"),
      absl::StrCat("B's step is ", FormatShare(std::abs(step.after - step.before), step.before),
                   step.after > step.before ? " longer" : " shorter",
                   " than A's. The largest "
                   "change is in ",
                   most.name, ", from ", FormatTime(most.before), " to ", FormatTime(most.after),
                   ".")};
  for (const auto& [label, run] : {std::pair("A: ", &before), {"B: ", &after}}) {
    for (const Finding& finding : run->verdict) {
      document.verdict.emplace_back(finding).text.insert(0, label);
    }
  }
  document.tables = {TableOf("Where the step goes", "part", comparison.step_ms, FormatTime),
                     TableOf("Actors that changed most", "actor", comparison.actor_ms, FormatTime),
                     TableOf("Ops that changed most", "op", comparison.op_ms, FormatTime),
                     TableOf("Bytes by collective", "kind", comparison.collective_bytes,
                             [](double bytes) { return FormatBytes(std::llround(bytes)); })};
  document.tables[0].is_ranking = false;
  std::erase_if(document.tables, [](const Table& table) { return table.rows.empty(); });
  return document;
}

}  // namespace troupe::inspect
