#include "job/report/format.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/byte_size.h"
#include "base/utf8.h"
#include "job/plan/plan.h"

namespace troupe {
namespace {

using Json = nlohmann::ordered_json;

// As in "0-3, 8", cut short where it would be long.
std::string FormatRanks(std::vector<int> ranks) {
  constexpr size_t kMostRuns = 3;
  std::ranges::sort(ranks);
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (runs.size() == kMostRuns)
      return absl::StrCat(runs[0], ", ", runs[1], ".. (", ranks.size(), ")");
    runs.push_back(absl::StrCat(ranks[first], last > first ? absl::StrCat("-", ranks[last]) : ""));
  }
  return absl::StrJoin(runs, ", ");
}

using Row = std::vector<std::string>;

std::string FormatTable(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t column = 0; column + 1 < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      absl::StrAppendFormat(&text, "  %-*s", widths[column], row[column]);
    }
    text += '\n';
  }
  return text;
}

// Gathers, under a heading, one row for all the ranks that have equal cells.
class RankTable {
 public:
  explicit RankTable(Row heading) : rows_({std::move(heading)}), ranks_(1) {}

  void Add(const std::vector<int>& ranks, Row cells, int64_t identity = 0) {
    const auto [entry, added] = indices_.emplace(std::pair(identity, cells), rows_.size());
    if (added) {
      rows_.push_back(std::move(cells));
      ranks_.emplace_back();
    }
    ranks_[entry->second].insert(ranks_[entry->second].end(), ranks.begin(), ranks.end());
  }

  std::string Format() && {
    if (rows_.size() == 1) return "  none\n";
    for (size_t index = 0; index < rows_.size(); ++index) {
      rows_[index].insert(rows_[index].begin(), index == 0 ? "ranks" : FormatRanks(ranks_[index]));
    }
    return FormatTable(rows_);
  }

 private:
  std::vector<Row> rows_;
  std::vector<std::vector<int>> ranks_;
  std::map<std::pair<int64_t, Row>, size_t> indices_;
};

std::array<std::pair<std::string_view, int64_t>, 5> PartsOf(const proto::Memory& memory) {
  return {{{"variables", memory.variable_bytes()},
           {"optimizer", memory.optimizer_bytes()},
           {"gradients", memory.gradient_bytes()},
           {"activations", memory.activation_bytes()},
           {"workspace", memory.workspace_bytes() + memory.own_workspace_bytes()}}};
}

int64_t TrafficOf(const KernelTally& tally) {
  return static_cast<int64_t>(std::min(tally.bytes, 0x1p62));
}

std::string FormatKernels(const std::vector<KernelTally>& kernels) {
  if (kernels.empty()) return "";
  std::vector<Row> rows = {{"kind", "launches", "read and written", "by"}};
  for (const KernelTally& tally : kernels) {
    rows.push_back({tally.kind, absl::StrCat(tally.launches), FormatBytes(TrafficOf(tally)),
                    absl::StrCat(tally.library ? "a library" : "Troupe",
                                 tally.tensor_cores ? ", on tensor cores" : "")});
  }
  return "\nKernels of a step, on rank 0\n" + FormatTable(rows);
}

std::string Quoted(std::string_view text) {
  return absl::StrCat(
      "\"",
      absl::StrReplaceAll(PrintableLines(text), {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}}),
      "\"");
}

void AppendDot(const proto::Plan& plan, const std::vector<int>& ranks, std::string& text) {
  constexpr std::array kColours = {"lightblue", "orange", "palegreen", "khaki",
                                   "wheat"};  // By stream.
  const auto node = [&](int actor) { return absl::StrCat("rank", plan.rank(), "_", actor); };
  absl::StrAppend(&text, "  subgraph cluster_", plan.rank(),
                  " {\n    label=", Quoted("ranks " + FormatRanks(ranks)), ";\n");
  std::vector<int> producers(plan.registers_size());
  for (int index = 0; index < plan.actor_size(); ++index) {
    const proto::Actor& actor = plan.actor(index);
    absl::StrAppend(&text, "    ", node(index), " [label=", Quoted(actor.name()),
                    ", fillcolor=", kColours[actor.stream()], "];\n");
    for (const int output : actor.output()) producers[output] = index;
    for (const int input : actor.input()) {
      const proto::Register& edge = plan.registers(input);
      const std::string label = absl::StrCat(edge.name(), "\nslots: ", edge.slots());
      absl::StrAppend(&text, "    ", node(producers[input]), " -> ", node(index),
                      edge.buffer().empty() ? " [style=dashed" : " [label=" + Quoted(label),
                      "];\n");
    }
  }
  text += "  }\n";
}

}  // namespace

std::string FormatSeconds(double seconds) {
  if (seconds >= 1) return absl::StrFormat("%.2f s", seconds);
  return absl::StrFormat("%.3g ms", seconds * 1e3);
}

std::string FormatText(const Forecast& forecast) {
  Row heading = {"peak"};
  for (const auto& [name, bytes] : PartsOf({})) heading.emplace_back(name);
  heading.emplace_back("sent in a step");
  RankTable memory(std::move(heading));
  RankTable collectives({"kind", "bytes", "times", "cause"});
  for (size_t index = 0; index < forecast.plans.size(); ++index) {
    const proto::Plan& plan = forecast.plans[index];
    Row cells = {FormatBytes(PeakBytes(plan))};
    for (const auto& [name, bytes] : PartsOf(plan.memory())) cells.push_back(FormatBytes(bytes));
    cells.push_back(FormatBytes(SentBytes(plan)));
    memory.Add(forecast.classes[index], std::move(cells));
    ForEachCollective(plan, [&](const proto::Collective& collective, int64_t times) {
      collectives.Add(forecast.classes[index],
                      {KindName(collective), FormatBytes(collective.bytes()), absl::StrCat(times),
                       Printable(collective.cause())},
                      collective.id());
    });
  }
  std::string notes;
  for (const std::string& notice : forecast.plans[0].notice())
    absl::StrAppend(&notes, "\nNote: ", Printable(notice), ".\n");
  if (const proto::Plan& first = forecast.plans[0]; first.has_pipeline()) {
    const int chunks = first.pipeline().chunks();
    absl::StrAppend(&notes, "\nSchedule: ", first.pipeline().schedule(), ", with ",
                    first.micro_batches(), " micro-batches and ", chunks,
                    chunks == 1 ? " chunk" : " chunks", " on a stage.\n");
  }
  const Hardware& hardware = forecast.hardware;
  return absl::StrCat(
      "Memory of each rank\n", std::move(memory).Format(), "\nCollectives of a step\n",
      std::move(collectives).Format(), FormatKernels(forecast.kernels), notes,
      absl::StrFormat(
          "\nModelled step: %s, with a pipeline bubble of %.1f%%. The plan cannot stall.\n"
          "The model takes a rank to be %s: %g GFLOP/s, %g GB/s of memory and %g us a "
          "kernel;\n%g GB/s within a host of %d ranks, %g GB/s between hosts and %g us a "
          "collective.\n",
          FormatSeconds(forecast.step_seconds), 100 * forecast.bubble, Printable(hardware.name),
          hardware.flops / 1e9, hardware.memory_bytes / 1e9, hardware.kernel_seconds * 1e6,
          hardware.link_bytes / 1e9, hardware.ranks_per_host, hardware.network_bytes / 1e9,
          hardware.collective_seconds * 1e6));
}

std::string FormatJson(const Forecast& forecast) {
  Json json;
  for (size_t index = 0; index < forecast.plans.size(); ++index) {
    const proto::Plan& plan = forecast.plans[index];
    const int64_t sent = SentBytes(plan);
    for (const int rank : forecast.classes[index]) {
      json["peak_bytes"][rank] = PeakBytes(plan);
      json["sent_bytes"][rank] = sent;
      for (const auto& [name, bytes] : PartsOf(plan.memory())) json["memory"][name][rank] = bytes;
    }
  }
  Json collectives = Json::array();
  const proto::Plan& first = forecast.plans[0];
  for (const int actor : first.order()) {
    ForEachInstruction(
        first.actor(actor).instruction(), [&](const proto::Instruction& instruction) {
          if (!instruction.has_collective()) return;
          const proto::Collective& collective = instruction.collective();
          collectives.push_back({{"kind", KindName(collective)},
                                 {"bytes", collective.bytes()},
                                 {"gradients", std::vector(collective.gradients().begin(),
                                                           collective.gradients().end())},
                                 {"cause", collective.cause()}});
        });
  }
  json["collectives"] = std::move(collectives);
  json["kernels"] = Json::array();
  for (const KernelTally& tally : forecast.kernels) {
    json["kernels"].push_back({{"kind", tally.kind},
                               {"library", tally.library},
                               {"launches", tally.launches},
                               {"bytes", TrafficOf(tally)},
                               {"tensor_cores", tally.tensor_cores}});
  }
  json["micro_batches"] = first.micro_batches();
  if (first.has_pipeline()) {
    json["schedule"] = first.pipeline().schedule();
    json["chunks"] = first.pipeline().chunks();
  }
  json["bubble"] = forecast.bubble;
  json["step_seconds"] = forecast.step_seconds;
  const Hardware& hardware = forecast.hardware;
  json["hardware"] = {{"name", hardware.name},
                      {"flops", hardware.flops},
                      {"memory_bytes_per_second", hardware.memory_bytes},
                      {"kernel_seconds", hardware.kernel_seconds},
                      {"ranks_per_host", hardware.ranks_per_host},
                      {"link_bytes_per_second", hardware.link_bytes},
                      {"network_bytes_per_second", hardware.network_bytes},
                      {"collective_seconds", hardware.collective_seconds}};
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string FormatDot(const Forecast& forecast) {
  std::string text = "digraph plan {\n  node [shape=box, style=filled];\n";
  for (size_t index = 0; index < forecast.plans.size(); ++index) {
    AppendDot(forecast.plans[index], forecast.classes[index], text);
  }
  return text + "}\n";
}

}  // namespace troupe
