#include "job/report/rank_classes.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "job/graph/loop.h"
#include "job/kinds/step.h"
#include "job/layout/reshard.h"
#include "job/passes/dictated_splits.h"

namespace troupe {
namespace {

using Cut = std::tuple<const Placement*, Sbps, Shape>;

Cut CutOf(const Value& value) {
  return {value.layout.placement, value.layout.sbp, value.type.shape};
}

void CollectSplits(const Graph& graph, std::set<Cut>& cuts) {
  for (const Value& value : graph.values) {
    if (std::ranges::any_of(value.layout.sbp, &Sbp::is_split)) cuts.insert(CutOf(value));
  }
  for (const Node& node : graph.nodes) {
    if (!node.loop) continue;
    CollectSplits(node.loop->condition, cuts);
    CollectSplits(node.loop->body, cuts);
  }
}

// For each placement, the mesh axes along which ranks differ even where their shards are alike.
std::map<const Placement*, std::set<int>> IrregularAxes(const Graph& graph) {
  std::map<const Placement*, std::set<int>> irregular;
  const auto add = [&](const Placement* placement, const std::vector<int>& axes) {
    if (!axes.empty()) irregular[placement].insert(axes.begin(), axes.end());
  };
  std::set<std::pair<Cut, Cut>> seen;
  for (const Node& node : graph.nodes) {
    // Ranks trade queries in pairs, which leaves out the middle one of an odd number.
    for (const int axis : AxesSplittingQueries(graph, node)) {
      if (node.placement->mesh()[axis] % 2 == 1) add(node.placement, {axis});
    }
    if (!node.Is(ops::kReshard) || node.role == Role::kUpdate) continue;
    const Value& from = graph.values[node.inputs[0]];
    const Value& to = graph.values[node.outputs[0]];
    if (!seen.emplace(CutOf(from), CutOf(to)).second) continue;
    for (const ReshardStep& step : PlanReshard(from.type.shape, from.layout, to.layout)) {
      const bool pairwise = step.from.placement->mesh() == step.to.placement->mesh() &&
                            step.from.sbp == step.to.sbp &&
                            std::ranges::none_of(step.from.placement->ranks(), [&](int rank) {
                              return step.to.placement->Contains(rank);
                            });
      if (step.kind != ReshardStep::Kind::kSend || pairwise) continue;
      for (const Placement* side : {step.from.placement, step.to.placement})
        add(side, AxesOfExchange(step, *side));
    }
  }
  return irregular;
}

}  // namespace

std::vector<std::vector<int>> RankClasses(const Graph& graph) {
  std::set<Cut> cuts;
  CollectSplits(graph, cuts);
  const std::map<const Placement*, std::set<int>> irregular = IrregularAxes(graph);
  std::map<Shape, int> class_of_traits;
  std::vector<std::vector<int>> classes;
  for (const int rank : graph.all_ranks->ranks()) {
    Shape traits;
    for (const auto& placement : graph.placements) {
      traits.push_back(placement->Contains(rank) ? 1 : 0);
      if (!placement->Contains(rank) || !irregular.contains(placement.get())) continue;
      const Shape coordinate = placement->CoordinateOf(rank);
      for (const int axis : irregular.at(placement.get())) traits.push_back(coordinate[axis]);
    }
    for (const auto& [placement, sbp, shape] : cuts) {
      if (!placement->Contains(rank)) continue;
      const Shape held = ShardOf(shape, {placement, sbp}, rank).shape;
      traits.insert(traits.end(), held.begin(), held.end());
    }
    const auto [entry, added] = class_of_traits.emplace(std::move(traits), classes.size());
    if (added) classes.emplace_back();
    classes[entry->second].push_back(rank);
  }
  return classes;
}

}  // namespace troupe
