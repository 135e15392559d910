#include "job/passes/print.h"

#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "job/graph/loop.h"
#include "job/ops/serialize.h"

namespace troupe {
namespace {

// It also prints a graph that the verifier would refuse, since that is when it is needed most.
class GraphPrinter {
 public:
  GraphPrinter(const Graph& graph, std::string indent, std::string& text)
      : graph_(graph), indent_(std::move(indent)), text_(text), names_(graph.values.size()) {}

  void Run() {
    for (const Node& node : graph_.nodes) {
      PrintNode(node);
      if (node.loop) PrintLoop(*node.loop);
    }
    for (const NamedValue& output : graph_.outputs)
      PrintResult("output", output.name, output.value);
    for (const NamedValue& metric : graph_.metrics)
      PrintResult("metric", metric.name, metric.value);
    for (const Variable& variable : graph_.variables) {
      if (variable.gradient != kNoValue)
        PrintResult("gradient", variable.names[0], variable.gradient);
    }
    for (const ValueId effect : graph_.effects) PrintResult("effect", "", effect);
  }

 private:
  std::string NameOf(ValueId value) {
    if (value < 0 || value >= names_.size()) return "%?";
    if (names_[value].empty()) {
      const std::string& name = graph_.values[value].name;
      const int earlier = uses_of_name_[name]++;
      names_[value] = absl::StrCat("%", name, earlier == 0 ? "" : absl::StrCat("#", earlier));
    }
    return names_[value];
  }

  std::string NamesOf(const ValueIds& values) {
    return absl::StrJoin(values, ", ",
                         [&](std::string* text, ValueId value) { *text += NameOf(value); });
  }

  std::string TypeOf(ValueId value) const {
    const auto& [dtype, shape] = graph_.type(value);
    const Sbps& sbp = graph_.layout(value).sbp;
    return absl::StrCat(troupe::NameOf(dtype), ToString(shape),
                        sbp.empty() ? "" : " " + ToString(sbp));
  }

  // Only what differs from a plain forward node on the one placement.
  std::vector<std::string> NotesOn(const Node& node) {
    std::vector<std::string> notes;
    if (graph_.placements.size() > 1) notes.push_back("@" + node.placement->name());
    if (node.role != Role::kForward)
      notes.emplace_back(node.role == Role::kBackward ? "backward" : "update");
    if (node.recompute) notes.emplace_back("recompute");
    if (node.per_micro_batch) notes.emplace_back("micro-batch");
    if (node.phase != 0) notes.push_back(absl::StrCat("phase=", node.phase));
    if (node.overwrites) notes.emplace_back("overwrites");
    if (node.chunked > 0) notes.emplace_back("in chunks");
    if (!node.required_sbp.empty()) notes.push_back("wants=" + ToString(node.required_sbp));
    if (!node.cause.empty()) notes.push_back("because " + node.cause);
    return notes;
  }

  void PrintNode(const Node& node) {
    const std::string inputs = NamesOf(node.inputs);
    const std::string outputs = NamesOf(node.outputs);
    absl::StrAppend(&text_, indent_, outputs, outputs.empty() ? "" : " = ", ToString(node.op));
    if (!inputs.empty()) absl::StrAppend(&text_, " (", inputs, ")");
    for (size_t index = 0; index < node.outputs.size(); ++index) {
      absl::StrAppend(&text_, index == 0 ? " : " : "; ", TypeOf(node.outputs[index]));
    }
    const std::vector<std::string> notes = NotesOn(node);
    absl::StrAppend(&text_, notes.empty() ? "" : "  // ", absl::StrJoin(notes, " "), "\n");
  }

  void PrintLoop(const Loop& loop) {
    if (!loop.reverse) {
      absl::StrAppend(&text_, indent_, "  condition:\n");
      GraphPrinter(loop.condition, indent_ + "    ", text_).Run();
    }
    absl::StrAppend(&text_, indent_, loop.reverse ? "  reverse body" : "  body",
                    " {states=", loop.states, " max_iterations=", loop.max_iterations, "}:\n");
    GraphPrinter(loop.body, indent_ + "    ", text_).Run();
  }

  void PrintResult(std::string_view what, const std::string& name, ValueId value) {
    absl::StrAppend(&text_, indent_, what, name.empty() ? "" : " '" + name + "'", ": ",
                    NameOf(value), "\n");
  }

  const Graph& graph_;
  const std::string indent_;
  std::string& text_;
  std::vector<std::string> names_;  // By value. Empty until it is first printed.
  std::unordered_map<std::string_view, int> uses_of_name_;
};

}  // namespace

std::string ToString(const Graph& graph) {
  std::string text;
  GraphPrinter(graph, "", text).Run();
  return text;
}

}  // namespace troupe
