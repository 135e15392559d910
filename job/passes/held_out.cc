#include "job/passes/held_out.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "job/kinds/step.h"
#include "job/ops/builder.h"
#include "job/ops/registry.h"
#include "job/passes/prune.h"

namespace troupe {
namespace {

// Every slice sends its terms to all ranks' hosts.
constexpr int64_t kMostSumElements = 1 << 20;

ValueId ReadTotal(Builder& builder, const Placement* placement, const TensorType& type, int input) {
  const int64_t count = ElementCount(type.shape);
  if (count == 0) return builder.Constant(type, 0);
  const ValueId flat = builder.Emit(ops::kInput({{type.dtype, {count}}, input}));
  return builder.Reshape(builder.Placed(flat, Layout::Uniform(placement, Sbp::Broadcast())),
                         type.shape);
}

}  // namespace

TimeSplitter HeldOutSplit::SplitterFor(int64_t span) const {
  return {rows_, span, absl::StrCat("evaluate ", rows_, " held-out samples a batch at a time")};
}

absl::StatusOr<TimeSplitter::SplitLoop> HeldOutSplit::Classify(const Graph& whole, const Node& node,
                                                               int64_t span) const {
  if (node.Is(ops::kInput)) return TimeSplitter::SplitLoop{{Sbp::Split(0)}};
  Sbps current;
  current.reserve(node.inputs.size());
  for (const ValueId input : node.inputs) current.push_back(times_[input]);
  if (std::ranges::none_of(current, &Sbp::is_split)) return TimeSplitter::SplitLoop{};
  const TimeSplitter splitter = SplitterFor(span);
  if (node.loop) return splitter.Split(whole, node, current);
  if (std::optional<TimeSignature> signature = splitter.Match(whole, node, current)) {
    return TimeSplitter::SplitLoop{*std::move(signature)};
  }
  return splitter.Refuse(whole, node,
                         "it mixes the samples of the batch. Hold out no more than one batch");
}

absl::StatusOr<HeldOutSplit> HeldOutSplit::Of(const Graph& whole, int64_t rows) {
  HeldOutSplit split(rows);
  split.times_.resize(whole.values.size());
  std::vector<int> earliest(whole.values.size());  // The first sweep in which a value is known.
  std::vector<bool> awaited(whole.values.size());  // By a node that reads rows.
  int64_t elements = 0;
  for (const Node& node : whole.nodes) {
    TROUPE_ASSIGN_OR_RETURN(const auto timing, split.Classify(whole, node, 1));
    int sweep = 0;
    for (const ValueId input : node.inputs) {
      sweep = std::max(sweep, earliest[input]);
      if (!timing.signature.empty()) awaited[input] = true;
    }
    for (size_t index = 0; index < node.outputs.size(); ++index) {
      const ValueId output = node.outputs[index];
      const Sbp time =
          timing.signature.empty() ? Sbp() : timing.signature[node.inputs.size() + index];
      earliest[output] = time.is_partial() ? sweep + 1 : sweep;
      if (time.is_split()) split.times_[output] = time;
      if (!time.is_partial()) continue;
      split.sums_.push_back({output, whole.type(output), sweep});
      split.sweeps_ = std::max(split.sweeps_, sweep + 1);
      elements += ElementCount(whole.shape(output));
      if (elements <= kMostSumElements) continue;
      return split.SplitterFor(1).Refuse(
          whole, node,
          absl::StrCat("the sums over the batch have more than ", kMostSumElements, " elements"));
    }
  }
  // The other sums can wait for the last sweep, which spares the earlier ones the model.
  MarkAncestors(whole, awaited);
  for (Sum& sum : split.sums_) {
    if (!awaited[sum.value]) sum.sweep = split.sweeps_ - 1;
  }
  return split;
}

absl::Status HeldOutSplit::Slice(Graph& graph, int sweep, int64_t rows, int first_input) const {
  const TimeSplitter splitter = SplitterFor(rows);
  // Signatures follow from the shapes of the whole, so they are found before any value shrinks.
  std::vector<TimeSplitter::SplitLoop> timings;
  for (const Node& node : graph.nodes) {
    TROUPE_ASSIGN_OR_RETURN(timings.emplace_back(), Classify(graph, node, rows));
  }
  std::map<ValueId, ValueId> totals;
  const auto use_total = [&](ValueId& value) {
    if (const auto total = totals.find(value); total != totals.end()) value = total->second;
  };
  std::vector<NamedValue> terms;
  auto sum = sums_.begin();
  auto timing = timings.begin();
  graph.DrainNodes([&](Node node) {
    const auto& [signature, loop] = *timing++;
    Builder builder(graph, node, Role::kForward);
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      ValueId& input = node.inputs[index];
      const bool adapts = !signature.empty() && signature[index] != times_[input];
      use_total(input);
      if (adapts) input = splitter.Adapt(builder, input, signature[index]);
    }
    if (!signature.empty()) {
      splitter.Locate(node, signature[node.inputs.size()]);
      node.loop = loop;
      for (const ValueId output : node.outputs)
        splitter.Shrink(graph.values[output], times_[output]);
      Resize(graph, node);
    }
    graph.nodes.push_back(node);
    for (; sum != sums_.end() && std::ranges::count(node.outputs, sum->value) > 0; ++sum) {
      if (sum->sweep < sweep) {
        const int input = first_input + static_cast<int>(sum - sums_.begin());
        totals[sum->value] = ReadTotal(builder, node.placement, sum->type, input);
      } else if (sum->sweep == sweep) {
        terms.insert(terms.end(), ElementCount(sum->type.shape),
                     {"term", builder.Cast(sum->value, DType::kF32)});
      }
    }
  });
  graph.ForEachResult(use_total);
  if (sweep < sweeps_) graph.metrics = std::move(terms);
  Prune(graph);
  return absl::OkStatus();
}

}  // namespace troupe
