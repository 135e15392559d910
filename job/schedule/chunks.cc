#include "job/schedule/chunks.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "job/kinds/step.h"

namespace troupe {

Stages::Stages(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (node.role != Role::kForward || node.inputs.empty() || node.Is(ops::kReshard) ||
        (graph.micro_batches > 1 && !node.per_micro_batch) || numbers_.contains(node.placement)) {
      continue;
    }
    int number = count_;
    for (const auto& [known, stage] : numbers_) {
      const auto shared = [&](int rank) { return known->Contains(rank); };
      if (std::ranges::any_of(node.placement->ranks(), shared)) number = std::min(number, stage);
    }
    numbers_[node.placement] = number;
    count_ = std::max(count_, number + 1);
  }
  count_ = std::max(count_, 1);
}

int Stages::Of(const Placement* placement) const {
  const auto found = numbers_.find(placement);
  return found == numbers_.end() ? 0 : found->second;
}

void AssignChunks(Graph& graph) {
  const Stages stages(graph);
  if (stages.count() == 1) return;
  const std::vector<bool> from_data = DependsOn(graph, ops::kInput);
  const std::vector<bool> from_variables = DependsOn(graph, ops::kVariable);
  constexpr int kNone = -1;
  std::vector<int> chunks(graph.origins.size(), kNone);
  std::vector<int> stage_of_chunk;
  for (const Node& node : graph.nodes) {
    if (!from_data[node.outputs[0]] || !from_variables[node.outputs[0]]) continue;
    const int stage = stages.Of(node.placement);
    if (stage_of_chunk.empty() || stage_of_chunk.back() != stage) stage_of_chunk.push_back(stage);
    chunks[node.origin] = static_cast<int>(stage_of_chunk.size()) - 1;
  }
  // What is no activation, such as a mask or the labels, goes with its first reader on its stage.
  std::vector<int> first_reader(graph.values.size(), kNone);
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const int stage = stages.Of(node.placement);
    int chunk = chunks[node.origin];
    if (chunk == kNone) chunk = first_reader[node.outputs[0]];
    if (chunk == kNone) {
      const auto first = std::ranges::find(stage_of_chunk, stage);
      chunk = first == stage_of_chunk.end() ? 0 : static_cast<int>(first - stage_of_chunk.begin());
    }
    graph.origins[node.origin].chunk = chunks[node.origin] = chunk;
    for (const ValueId input : node.inputs) {
      if (stages.Of(graph.layout(input).placement) != stage) continue;
      first_reader[input] =
          first_reader[input] == kNone ? chunk : std::min(first_reader[input], chunk);
    }
  }
}

int CountChunks(const Graph& graph) {
  return std::ranges::max_element(graph.origins, {}, &Origin::chunk)->chunk + 1;
}

}  // namespace troupe
