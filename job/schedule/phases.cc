#include "job/schedule/phases.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <vector>

#include "job/kinds/step.h"
#include "job/schedule/chunks.h"

namespace troupe {
namespace {

// With one micro-batch the nodes' order is the schedule. Only numbers that ranks work out from the
// inputs, such as the count of labels, move to the front, where ranks are still in step.
void PhaseWholeStep(Graph& graph) {
  const std::vector<bool> from_variables = DependsOn(graph, ops::kVariable);
  std::vector<bool> early(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (!node.Is(ops::kReshard) || node.role != Role::kForward) continue;
    const ValueId value = node.outputs[0];
    early[value] = !from_variables[value] && ElementCount(graph.shape(value)) == 1;
  }
  MarkAncestors(graph, early);
  for (Node& node : graph.nodes) node.phase = AnyMarked(node.outputs, early) ? kProloguePhase : 0;
}

// Gives each node the earliest phase that its inputs allow and that suits what it does: odd for a
// transfer between stages, and even for all else.
void PhaseMicroBatches(Graph& graph) {
  const Stages stages(graph);
  const int chunks = CountChunks(graph);
  const int after_all_chunks = BackwardPhase(0, chunks) + 2;
  // By value, the phase that makes it. What needs no micro-batch is ready before the first.
  std::vector<int> ready(graph.values.size(), kProloguePhase);
  int last = 0;
  for (Node& node : graph.nodes) {
    if (node.role == Role::kUpdate) continue;
    int phase = kProloguePhase;
    for (const ValueId input : node.inputs) phase = std::max(phase, ready[input]);
    const bool transfers =
        node.Is(ops::kReshard) &&
        stages.Of(node.placement) != stages.Of(graph.layout(node.inputs[0]).placement);
    const auto is_from_another_phase = [&](ValueId input) {
      return ready[input] != phase && ready[input] != kProloguePhase;
    };
    // A node that runs once a step on a total, such as an accumulated gradient, runs with the last
    // micro-batch of that total's phase. If it joins two phases, neither must wait for the other.
    if (!node.per_micro_batch && phase != kProloguePhase &&
        (transfers || std::ranges::any_of(node.inputs, is_from_another_phase))) {
      phase = std::max(phase, after_all_chunks);
    }
    if (transfers && phase != kProloguePhase) {
      phase += IsTransfer(phase) ? 2 : 1;
    } else if (node.per_micro_batch) {
      // No earlier than its chunk's turn, even if its inputs are ready. Otherwise its results would
      // be held for every micro-batch in flight.
      const int chunk = graph.origins[node.origin].chunk;
      phase = std::max(phase + (phase + 2) % 2, node.role == Role::kForward
                                                    ? ForwardPhase(chunk)
                                                    : BackwardPhase(chunk, chunks));
    } else if (IsTransfer(phase)) {
      ++phase;
    }
    node.phase = phase;
    for (const ValueId output : node.outputs) ready[output] = phase;
    last = std::max(last, phase);
  }
  // Updates change the variables, so they wait until every stage has finished reading them.
  for (Node& node : graph.nodes) {
    if (node.role == Role::kUpdate) node.phase = last + 2 - last % 2;
  }
}

}  // namespace

void AssignPhases(Graph& graph) {
  if (graph.micro_batches == 1) {
    PhaseWholeStep(graph);
  } else {
    PhaseMicroBatches(graph);
  }
  SortByPhase(graph);
}

void SortByPhase(Graph& graph) {
  // Nodes are large and phases few, so dealing them out beats sorting them. A tail that is in order
  // stays where it is.
  auto tail = graph.nodes.begin();
  int latest = kProloguePhase;
  for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
    if (node->phase < latest) tail = node + 1;
    latest = std::max(latest, node->phase);
  }
  std::map<int, std::deque<Node>> by_phase;
  for (auto count = tail - graph.nodes.begin(); count > 0; --count, graph.nodes.pop_front())
    by_phase[graph.nodes.front().phase].push_back(std::move(graph.nodes.front()));
  for (auto& [phase, nodes] : std::views::reverse(by_phase)) {
    for (; !nodes.empty(); nodes.pop_back()) graph.nodes.push_front(std::move(nodes.back()));
  }
}

}  // namespace troupe
