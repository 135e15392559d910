#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "job/graph/graph.h"
#include "job/kinds/step.h"

namespace troupe {

// What a while_loop node runs. Its blocks are graphs of their own, all on the node's placement,
// whose sources are `parameter` nodes: each has the `index` of one of the loop node's inputs.
//
// The node's inputs are the first states, then all else that the blocks read. Its outputs are the
// last states, the number of iterations, and then a stack for each further output of the body, with
// a row for each iteration.
//
// The gradient of a loop is a reverse loop. It has no condition, but counts down from its last
// input. Its body runs the forward body again from `stacked` parameters, which are rows of the
// forward loop's stacks of states, and then that body's backward pass.
struct Loop {
  Graph condition;
  Graph body;
  int states = 0;
  int64_t max_iterations = 0;
  bool reverse = false;

  // Of its node, which has these inputs in the graph `outer`.
  std::vector<TensorType> ResultTypes(const Graph& outer, std::span<const ValueId> inputs) const;
};

// Calls pass(Graph&) for the graph, and for the blocks of its loops at any depth.
template <typename Pass>
void ForEachBlock(Graph& graph, const Pass& pass) {
  for (Node& node : graph.nodes) {
    if (!node.loop) continue;
    const auto loop = std::make_shared<Loop>(*node.loop);  // Other nodes may share the old one.
    ForEachBlock(loop->condition, pass);
    ForEachBlock(loop->body, pass);
    node.loop = loop;
  }
  pass(graph);
}

inline int ParameterIndex(const Node& node) { return node.op.As<ops::Parameter>().index; }
inline bool IsStacked(const Node& node) {
  return node.Is(ops::kParameter) && node.op.As<ops::Parameter>().stacked;
}

// The SBP of a stack whose rows have `row`, and back.
inline Sbp OfStack(Sbp row) {
  if (row.is_split()) ++row.axis;
  return row;
}
inline Sbp OfRow(Sbp stack) {
  if (stack.is_split()) --stack.axis;
  return stack;
}

}  // namespace troupe
