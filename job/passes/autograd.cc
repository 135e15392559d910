#include "job/passes/autograd.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "job/graph/op_definition.h"
#include "job/ops/builder.h"

namespace troupe {
namespace {

class Autograd {
 public:
  explicit Autograd(Graph& graph)
      : graph_(graph),
        varies_(graph.values.size()),
        from_data_(DependsOn(graph, "input")),
        terms_(graph.values.size()) {
    for (const Variable& variable : graph.variables) varies_[variable.value] = variable.trained;
    for (const Node& node : graph.nodes) {
      if (!node.op->gradient || !IsFloat(graph.type(node.outputs[0]).dtype)) continue;
      varies_[node.outputs[0]] = AnyMarked(node.inputs, varies_);
    }
  }

  void Run() {
    const ValueId loss = graph_.metrics[0].value;
    if (!varies_[loss]) return;
    const std::vector<int> producers = Producers(graph_);
    Builder seed(graph_, graph_.nodes[producers[loss]], Role::kBackward);
    terms_[loss].push_back(seed.Constant(graph_.type(loss), 1));
    for (int index = producers[loss]; index >= 0; --index) {
      if (!graph_.nodes[index].op->gradient) continue;
      // A copy, because the list grows.
      const Node forward = graph_.nodes[index];
      if (!terms_[forward.outputs[0]].empty()) Differentiate(forward);
    }
    for (Variable& variable : graph_.variables) {
      if (terms_[variable.value].empty()) continue;
      variable.gradient = Total(graph_.nodes[producers[variable.value]]);
    }
  }

 private:
  void Differentiate(const Node& forward) {
    std::vector<bool> wanted;
    wanted.reserve(forward.inputs.size());
    for (const ValueId input : forward.inputs) wanted.push_back(varies_[input]);
    Backward back(graph_, forward, Total(forward), std::move(wanted));
    const size_t first_new = graph_.nodes.size();
    forward.op->gradient(back);
    for (size_t index = first_new; index < graph_.nodes.size(); ++index) {
      const auto given = std::ranges::find(back.gradients(), graph_.nodes[index].outputs[0]);
      if (given == back.gradients().end()) continue;
      graph_.nodes[index].gradient_of = forward.inputs[given - back.gradients().begin()];
    }
    for (size_t input = 0; input < forward.inputs.size(); ++input) {
      if (const ValueId term = back.gradients()[input]; term != kNoValue) {
        AddTerm(back, forward.inputs[input], term);
      }
    }
  }

  // Terms are added as they come, so that each is freed early.
  void AddTerm(Builder& builder, ValueId value, ValueId term) {
    for (ValueId& sum : terms_[value]) {
      if (graph_.layout(sum).placement != builder.context().placement) continue;
      sum = builder.Binary("add", sum, term);
      builder.last_node().gradient_of = value;
      return;
    }
    terms_[value].push_back(term);
  }

  // The whole gradient of a node's first output, on that node's placement.
  ValueId Total(const Node& forward) {
    const ValueId value = forward.outputs[0];
    Builder builder(graph_, forward, Role::kBackward);
    for (const ValueId term : std::exchange(terms_[value], {})) {
      const bool moves = graph_.layout(term).placement != builder.context().placement;
      AddTerm(builder, value, moves ? builder.Map("identity", {term}) : term);
    }
    ValueId total = terms_[value][0];
    // An activation's gradient takes the activation's layout. What is computed from variables alone
    // leaves its gradient a partial sum, to be reduced once, at the variable.
    if (from_data_[value]) {
      total = builder.Map("identity", {total});
      builder.last_node().gradient_of = value;
    }
    graph_.values[total].name = absl::StrCat(graph_.values[value].name, "/gradient");
    return total;
  }

  Graph& graph_;
  std::vector<bool> varies_;  // With a trained variable.
  std::vector<bool> from_data_;
  std::vector<std::vector<ValueId>> terms_;  // Of each value's gradient: one for each placement.
};

}  // namespace

void AddGradients(Graph& graph) { Autograd(graph).Run(); }

}  // namespace troupe
