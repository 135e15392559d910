#include "job/passes/reduce_gradients.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "job/kinds/step.h"
#include "job/ops/builder.h"

namespace troupe {
namespace {

Layout ZeroLayout(const Graph& graph, const Variable& variable) {
  Layout layout = graph.layout(variable.value);
  const Layout& gradient = graph.layout(variable.gradient);
  const Shape& shape = graph.shape(variable.value);
  for (int mesh_axis = 0; mesh_axis < layout.sbp.size(); ++mesh_axis) {
    if (!layout.sbp[mesh_axis].is_broadcast() || !gradient.sbp[mesh_axis].is_partial() ||
        layout.placement->AxisName(mesh_axis) == kReplicaAxis) {
      continue;
    }
    // An axis that a later mesh axis cuts could not be scattered and gathered by one collective.
    for (int axis = 0; axis < shape.size(); ++axis) {
      const bool cut_later = std::any_of(layout.sbp.begin() + mesh_axis, layout.sbp.end(),
                                         [&](const Sbp& entry) { return entry.Splits(axis); });
      if (cut_later || shape[axis] < layout.placement->mesh()[mesh_axis]) continue;
      layout.sbp[mesh_axis] = Sbp::Split(axis);
      break;
    }
  }
  return layout;
}

class GradientReducer {
 public:
  GradientReducer(Graph& graph, int zero_stage, const std::vector<bool>& sharded)
      : graph_(graph), zero_stage_(zero_stage), sharded_(sharded), uses_(UseCounts(graph)) {
    for (Variable& variable : graph.variables) {
      if (variable.gradient != kNoValue) owners_.emplace(variable.gradient, &variable);
    }
  }

  void Run() {
    graph_.DrainNodes([&](Node node) {
      if (ReducesEachMicroBatch(node)) return ReduceBeforeAccumulating(std::move(node));
      const ValueIds outputs = node.outputs;
      Builder builder(graph_, node, Role::kBackward);
      graph_.nodes.push_back(std::move(node));
      for (const ValueId output : outputs) {
        for (auto [owner, end] = owners_.equal_range(output); owner != end; ++owner) {
          owner->second->gradient = Reduce(builder, *owner->second, output);
        }
      }
    });
    for (const auto& placement : graph_.placements) AppendWaiting(placement.get());

    const std::vector<int> producers = Producers(graph_);
    for (Variable& variable : graph_.variables) {
      if (!variable.trained || variable.gradient != kNoValue) continue;
      Builder builder(graph_, graph_.nodes[producers[variable.value]], Role::kUpdate);
      variable.gradient = builder.Placed(builder.Constant(graph_.type(variable.value), 0),
                                         graph_.layout(variable.value));
    }
  }

 private:
  struct Waiting {
    Node accumulate;
    Layout updated_as;
  };

  Layout UpdateLayout(const Variable& variable) const {
    const bool shards = zero_stage_ > 0 || (!sharded_.empty() && sharded_[variable.job_index]);
    return shards ? ZeroLayout(graph_, variable) : graph_.layout(variable.value);
  }

  ValueId Reduce(Builder& builder, const Variable& variable, ValueId gradient) {
    return Reduce(builder, variable, gradient, UpdateLayout(variable));
  }

  static ValueId Reduce(Builder& builder, const Variable& variable, ValueId gradient,
                        const Layout& layout) {
    const ValueId reduced =
        builder.Reshard(gradient, layout,
                        absl::StrCat("the gradient of ", variable.names[0], " is ",
                                     ToString(builder.graph().layout(gradient).sbp),
                                     " but its update needs ", ToString(layout.sbp)));
    if (reduced != gradient) builder.last_node().gradients = {variable.names[0]};
    return reduced;
  }

  bool ReducesEachMicroBatch(const Node& node) const {
    if (zero_stage_ < 2 || !node.Is(ops::kAccumulate)) return false;
    const ValueId total = node.outputs[0];
    if (uses_[total] > 0 || owners_.count(total) != 1) return false;
    const Variable& variable = *owners_.find(total)->second;
    return UpdateLayout(variable) != graph_.layout(variable.value);
  }

  // The accumulation waits until the next gradient is ready, so that the reduction overlaps the
  // work in between and only one whole gradient is kept waiting.
  void ReduceBeforeAccumulating(Node accumulate) {
    AppendWaiting(accumulate.placement);
    Builder builder(graph_, accumulate, Role::kBackward);
    const ValueId total = accumulate.outputs[0];
    const Variable& variable = *owners_.find(total)->second;
    // Only what makes the accumulator smaller is worth doing each time. Copies agree once a step.
    const Layout updated_as = UpdateLayout(variable);
    Layout layout = updated_as;
    for (size_t axis = 0; axis < layout.sbp.size(); ++axis) {
      if (layout.sbp[axis].is_broadcast() && graph_.layout(total).sbp[axis].is_partial())
        layout.sbp[axis] = Sbp::Partial();
    }
    accumulate.inputs[0] = Reduce(builder, variable, accumulate.inputs[0], layout);
    graph_.values[total].layout = layout;
    const Placement* placement = accumulate.placement;
    waiting_.emplace(placement, Waiting{std::move(accumulate), updated_as});
  }

  void AppendWaiting(const Placement* placement) {
    auto entry = waiting_.extract(placement);
    if (!entry) return;
    const Node& accumulate = graph_.nodes.emplace_back(std::move(entry.mapped().accumulate));
    Builder builder(graph_, accumulate, Role::kBackward);
    Variable& variable = *owners_.find(accumulate.outputs[0])->second;
    variable.gradient = Reduce(builder, variable, variable.gradient, entry.mapped().updated_as);
  }

  Graph& graph_;
  const int zero_stage_;
  const std::vector<bool>& sharded_;
  const std::vector<int> uses_;
  std::multimap<ValueId, Variable*> owners_;  // One value can be the gradient of several.
  std::map<const Placement*, Waiting> waiting_;
};

}  // namespace

void ReduceGradients(Graph& graph, int zero_stage, const std::vector<bool>& sharded) {
  GradientReducer(graph, zero_stage, sharded).Run();
}

}  // namespace troupe
