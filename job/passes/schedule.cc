#include "job/passes/schedule.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <vector>

#include "job/kinds/step.h"

namespace troupe {
namespace {

// Stages are numbered as the forward pass reaches them. Placements that share a rank cannot work at
// the same time, and so share a stage.
class Stages {
 public:
  explicit Stages(const Graph& graph) {
    for (const Node& node : graph.nodes) {
      if (!node.per_micro_batch || node.role != Role::kForward || node.inputs.empty() ||
          node.Is(ops::kReshard) || numbers_.contains(node.placement)) {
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
  }

  int Of(const Placement* placement) const {
    const auto found = numbers_.find(placement);
    return found == numbers_.end() ? 0 : found->second;
  }

  int PhaseOf(const Node& node) const {
    const int stage = Of(node.placement);
    return 2 * (node.role == Role::kForward ? stage : 2 * std::max(count_, 1) - 1 - stage);
  }

 private:
  std::map<const Placement*, int> numbers_;
  int count_ = 0;
};

// With one micro-batch the nodes' order is the schedule. Only numbers that ranks work out from the
// inputs, such as the count of labels, move to the front, where ranks are still in step.
void ScheduleWholeStep(Graph& graph) {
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
void ScheduleMicroBatches(Graph& graph) {
  const Stages stages(graph);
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
    if (transfers && phase != kProloguePhase) {
      // Straight after the compute that it sends, so that the receiver finds it there.
      phase += 1 - phase % 2;
    } else if (node.per_micro_batch) {
      // No earlier than its stage's turn, even if its inputs are ready. Otherwise a stage would
      // run ahead, and hold more micro-batches than 1F1B allows.
      phase = std::max(phase + (phase + 2) % 2, stages.PhaseOf(node));
    } else if (phase != kProloguePhase) {
      // It runs once a step on a total, such as an accumulated gradient, and so with the last
      // micro-batch.
      phase += phase % 2;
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

void Schedule(Graph& graph) {
  if (graph.micro_batches == 1) {
    ScheduleWholeStep(graph);
  } else {
    ScheduleMicroBatches(graph);
  }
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
