#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "job/graph/graph.h"
#include "job/ops/registry.h"

namespace troupe {

inline bool IsView(const Node& node) {
  return DefinitionOf(node).storage == OpDefinition::Storage::kView;
}

template <typename... Kinds>
bool HasAny(const Graph& graph, const Kinds&... kinds) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) { return node.Is(kinds...); });
}

inline bool RunTogether(const Node& a, const Node& b) {
  return a.placement == b.placement && a.phase == b.phase && a.role == b.role &&
         a.per_micro_batch == b.per_micro_batch;
}

// Whether every rank has the same elements of both.
inline bool Alike(const Graph& graph, ValueId a, ValueId b) {
  return graph.shape(a) == graph.shape(b) && graph.layout(a) == graph.layout(b);
}

// For each value, whether it changes in place before the update, as a running mean does. A reader
// of one must not move.
std::vector<bool> ChangingValues(const Graph& graph);

// How many node inputs each value is, and one more if the step or block gives it as a result.
std::vector<int> UsesWithResults(Graph& graph);

// Rebuilds a graph's nodes in order. Ordinary nodes that nothing reads any more are dropped.
class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : graph_(graph), producers_(graph.values.size(), -1) {}

  // Calls visit(Node) for each node, which appends it or what replaces it.
  template <typename Visit>
  void Run(Visit visit) {
    graph_.DrainNodes(visit);
    DropUnread();
  }

  void Append(Node node);
  // Appends a node that runs where and when `like` does, and defines `output`.
  void Define(ValueId output, const Node& like, Op op, ValueIds inputs);
  // The same for a view of `input` in the shape that `output` has.
  void DefineAsReshape(ValueId output, const Node& like, ValueId input);
  // A value that is like `like` in all but its shape, and that no node defines yet.
  ValueId NewValue(ValueId like, Shape shape);

  const Node& ProducerOf(ValueId value) const { return graph_.nodes[producers_[value]]; }
  // The value whose memory `value` is.
  ValueId BeneathViews(ValueId value) const;

 private:
  void DropUnread();

  Graph& graph_;
  std::vector<int> producers_;
};

}  // namespace troupe
