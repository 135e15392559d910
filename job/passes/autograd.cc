#include "job/passes/autograd.h"

#include <algorithm>
#include <memory>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "job/graph/loop.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/scalar_functions.h"
#include "job/kinds/step.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/passes/prune.h"

namespace troupe {
namespace {

// The inputs of a custom_gradient node that follow y.
struct CustomOperands {
  ValueId dy;
  std::span<const ValueId> xs;
  std::span<const ValueId> dxs;

  explicit CustomOperands(const Node& node)
      : dy(node.inputs[1]),
        xs(std::span(node.inputs).subspan(2, node.inputs.size() / 2 - 1)),
        dxs(std::span(node.inputs).last(xs.size())) {}
};

class Autograd {
 public:
  // The marks are those of the graph's sources: which vary with a trained variable, and which with
  // the data.
  Autograd(Graph& graph, std::vector<bool> varies, std::vector<bool> from_data)
      : graph_(graph),
        producers_(Producers(graph)),
        forward_nodes_(static_cast<int>(graph.nodes.size())),
        varies_(std::move(varies)),
        from_data_(std::move(from_data)),
        terms_(graph.values.size()) {
    for (const Node& node : graph.nodes) {
      if (node.inputs.empty()) continue;
      const OpDefinition& definition = DefinitionOf(node);
      const bool passes =
          node.Is(ops::kCustomGradient)
              ? std::ranges::any_of(CustomOperands(node).xs,
                                    [&](ValueId x) -> bool { return varies_[x]; })
              : AnyMarked(node.inputs, varies_) && (definition.gradient || node.loop);
      for (const ValueId output : node.outputs) {
        from_data_[output] = AnyMarked(node.inputs, from_data_);
        varies_[output] =
            passes && IsFloat(graph.type(output).dtype) &&
            (node.loop || definition.all_outputs_differentiable || output == node.outputs[0]);
      }
    }
  }

  Builder BuilderAt(ValueId value) const {
    return {graph_, graph_.nodes[producers_[value]], Role::kBackward};
  }

  void Seed(ValueId value, ValueId gradient) {
    if (varies_[value]) AddTerm(BuilderAt(value), value, gradient);
  }

  absl::Status Propagate() {
    for (int index = forward_nodes_ - 1; index >= 0; --index) {
      const Node& node = graph_.nodes[index];
      const auto has_terms = [&](ValueId output) { return !terms_[output].empty(); };
      if (node.inputs.empty() || std::ranges::none_of(node.outputs, has_terms)) continue;
      if (node.loop) {
        TROUPE_RETURN_IF_ERROR(DifferentiateLoop(index));
      } else if (node.Is(ops::kCustomGradient)) {
        TROUPE_RETURN_IF_ERROR(DifferentiateCustom(index));
      } else {
        Differentiate(Node(node));  // A copy, because the list grows.
      }
    }
    return absl::OkStatus();
  }

  // The whole gradient of a value, on the value's placement, or kNoValue if it has none.
  ValueId Total(ValueId value) {
    if (terms_[value].empty()) return kNoValue;
    Builder builder = BuilderAt(value);
    for (const ValueId term : std::exchange(terms_[value], {})) {
      const bool moves = graph_.layout(term).placement != builder.context().placement;
      AddTerm(builder, value, moves ? builder.Emit(ops::kIdentity, {term}) : term);
    }
    ValueId total = terms_[value][0];
    // An activation's gradient takes the activation's layout. What is computed from variables alone
    // leaves its gradient a partial sum, to be reduced once, at the variable.
    if (from_data_[value]) {
      total = builder.Emit(ops::kIdentity, {total});
      builder.last_node().gradient_of = value;
    }
    graph_.values[total].name = absl::StrCat(graph_.values[value].name, "/gradient");
    return total;
  }

 private:
  // Terms are added as they come, so that each is freed early.
  void AddTerm(Builder builder, ValueId value, ValueId term) {
    for (ValueId& sum : terms_[value]) {
      if (graph_.layout(sum).placement != builder.context().placement) continue;
      sum = builder.Emit(ops::kAdd, {sum, term});
      builder.last_node().gradient_of = value;
      return;
    }
    terms_[value].push_back(term);
  }

  void Differentiate(const Node& forward) {
    std::vector<bool> wanted;
    wanted.reserve(forward.inputs.size());
    for (const ValueId input : forward.inputs) wanted.push_back(varies_[input]);
    ValueIds totals;
    totals.reserve(forward.outputs.size());
    for (const ValueId output : forward.outputs) totals.push_back(Total(output));
    Backward back(graph_, forward, std::move(totals), std::move(wanted));
    const size_t first_new = graph_.nodes.size();
    DefinitionOf(forward).gradient(back);
    for (size_t index = first_new; index < graph_.nodes.size(); ++index) {
      const auto given = std::ranges::find(back.gradients(), graph_.nodes[index].outputs[0]);
      if (given == back.gradients().end()) continue;
      graph_.nodes[index].gradient_of = forward.inputs[given - back.gradients().begin()];
    }
    for (size_t input = 0; input < forward.inputs.size(); ++input) {
      if (const ValueId term = back.gradients()[input]; term != kNoValue) {
        AddTerm({graph_, forward, Role::kBackward}, forward.inputs[input], term);
      }
    }
  }

  // Copies the nodes between dy and the dx, with the real gradient in place of dy.
  absl::Status DifferentiateCustom(int index) {
    const Node forward = graph_.nodes[index];
    const CustomOperands operands(forward);
    std::unordered_map<ValueId, ValueId> copies = {{operands.dy, Total(forward.outputs[0])}};
    const auto copy_of = [&](ValueId value) {
      return copies.contains(value) ? copies.at(value) : value;
    };
    Builder builder(graph_, forward, Role::kBackward);
    for (int between = producers_[operands.dy] + 1; between < index; ++between) {
      const Node node = graph_.nodes[between];
      ValueIds inputs(node.inputs.size());
      std::ranges::transform(node.inputs, inputs.begin(), copy_of);
      // A mask or a slope waits for the backward pass too, where it joins the ops that read it.
      if (inputs == node.inputs && FindScalarFunction(node.op.kind()) == nullptr) continue;
      if (node.loop || DefinitionOf(node).storage == OpDefinition::Storage::kInPlace) {
        return Refusal(graph_.origins[node.origin].description,
                       ": cannot be part of the gradient of ",
                       graph_.origins[forward.origin].description);
      }
      ValueId copy = builder.Emit(node.op, std::move(inputs));
      for (const ValueId output : node.outputs) copies[output] = copy++;
    }
    for (size_t x = 0; x < operands.xs.size(); ++x) {
      if (varies_[operands.xs[x]]) AddTerm(builder, operands.xs[x], copy_of(operands.dxs[x]));
    }
    return absl::OkStatus();
  }

  // The reverse loop's states are gradients: first those of the forward loop's states, and then a
  // sum over the iterations for each captured tensor. Sets `sources` to the forward input of each.
  absl::StatusOr<Graph> ReverseBody(const Node& forward, std::vector<int>& sources) const {
    const Loop& loop = *forward.loop;
    Graph body = loop.body;
    ValueIds parameters(forward.inputs.size(), kNoValue);
    std::vector<bool> varies(body.values.size());
    std::vector<bool> from_data(body.values.size());
    for (const Node& node : body.nodes) {
      if (!node.Is(ops::kParameter)) continue;
      const int index = ParameterIndex(node);
      parameters[index] = node.outputs[0];
      from_data[node.outputs[0]] = index < loop.states;
      varies[node.outputs[0]] =
          varies_[index < loop.states ? forward.outputs[index] : forward.inputs[index]];
    }
    Autograd inner(body, std::move(varies), std::move(from_data));
    Builder builder(body, {.placement = forward.placement, .role = Role::kBackward});
    const auto add_state = [&](int source) {
      sources.push_back(source);
      return builder.Emit(ops::kParameter(
          {graph_.type(forward.inputs[source]), static_cast<int>(sources.size()) - 1}));
    };
    const std::vector<NamedValue> next_states = std::exchange(body.outputs, {});
    for (int state = 0; state < loop.states; ++state) {
      if (varies_[forward.outputs[state]]) inner.Seed(next_states[state].value, add_state(state));
    }
    TROUPE_RETURN_IF_ERROR(inner.Propagate());
    for (int index = 0; index < parameters.size(); ++index) {
      const ValueId gradient =
          parameters[index] == kNoValue ? kNoValue : inner.Total(parameters[index]);
      if (index < loop.states && varies_[forward.outputs[index]]) {
        body.outputs.push_back({"", gradient != kNoValue
                                        ? gradient
                                        : builder.Constant(graph_.type(forward.inputs[index]), 0)});
      } else if (gradient != kNoValue) {
        body.outputs.push_back({"", builder.Emit(ops::kAdd, {add_state(index), gradient})});
      }
    }
    Prune(body);
    return body;
  }

  absl::Status DifferentiateLoop(int index) {
    Node forward = graph_.nodes[index];
    Loop loop = *forward.loop;
    std::vector<int> sources;
    Loop reverse{.max_iterations = loop.max_iterations, .reverse = true};
    TROUPE_ASSIGN_OR_RETURN(reverse.body, ReverseBody(forward, sources));
    reverse.states = static_cast<int>(sources.size());

    Builder builder(graph_, forward, Role::kBackward);
    ValueIds inputs;

    for (const int source : sources) {
      const ValueId last = source < loop.states ? Total(forward.outputs[source]) : kNoValue;
      inputs.push_back(last != kNoValue ? last
                                        : builder.Constant(graph_.type(forward.inputs[source]), 0));
    }
    // Of the forward states, only those that the reverse body still reads are stacked.
    for (Node& node : reverse.body.nodes) {
      if (!node.Is(ops::kParameter) || node.outputs[0] >= loop.body.values.size()) continue;
      const int source = ParameterIndex(node);
      auto& parameter = node.op.Edit<ops::Parameter>();
      parameter.index = static_cast<int>(inputs.size());
      inputs.push_back(forward.inputs[source]);
      if (source >= loop.states) continue;
      Value stack = graph_.values[forward.outputs[source]];
      stack.name += "/stack";
      stack.type.shape.insert(stack.type.shape.begin(), loop.max_iterations);
      TROUPE_RETURN_IF_ERROR(
          Annotate(CheckShape(stack.type.shape),
                   graph_.origins[forward.origin].description +
                       ": its gradient keeps a state for each of max_iterations"));
      inputs.back() = forward.outputs.emplace_back(graph_.AddValue(std::move(stack)));
      loop.body.outputs.push_back({"", node.outputs[0]});
      parameter.stacked = true;
    }
    inputs.push_back(forward.outputs[loop.states]);
    const ValueId first = builder.EmitLoop(std::move(reverse), std::move(inputs));
    for (int state = 0; state < sources.size(); ++state) {
      const ValueId input = forward.inputs[sources[state]];
      if (varies_[input]) AddTerm(builder, input, first + state);
    }
    forward.loop = std::make_shared<const Loop>(std::move(loop));
    graph_.nodes[index] = std::move(forward);
    return absl::OkStatus();
  }

  Graph& graph_;
  const std::vector<int> producers_;
  const int forward_nodes_;
  std::vector<bool> varies_;
  std::vector<bool> from_data_;
  std::vector<ValueIds> terms_;  // Of each value's gradient: one for each placement.
};

std::vector<bool> TrainedValues(const Graph& graph) {
  std::vector<bool> trained(graph.values.size());
  for (const Variable& variable : graph.variables) trained[variable.value] = variable.trained;
  return trained;
}

}  // namespace

absl::Status AddGradients(Graph& graph) {
  Autograd autograd(graph, TrainedValues(graph), DependsOn(graph, ops::kInput));
  const ValueId loss = graph.metrics[0].value;
  autograd.Seed(loss, autograd.BuilderAt(loss).Constant(graph.type(loss), 1));
  TROUPE_RETURN_IF_ERROR(autograd.Propagate());
  for (Variable& variable : graph.variables) variable.gradient = autograd.Total(variable.value);
  DropCustomGradients(graph);
  return absl::OkStatus();
}

void DropCustomGradients(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (!node.Is(ops::kCustomGradient)) continue;
    node.op = ops::kIdentity;
    node.inputs.resize(1);
  }
}

absl::StatusOr<Vjp> VjpOf(const Graph& forward, ValueId result) {
  if (std::ranges::any_of(forward.nodes, [](const Node& node) { return node.loop != nullptr; })) {
    return absl::InternalError("a loop's backward pass cannot be apart from its forward pass");
  }
  Vjp vjp{forward};
  Graph& graph = vjp.graph;
  Autograd autograd(graph, TrainedValues(graph), DependsOn(graph, ops::kInput));
  vjp.cotangent =
      graph.AddValue({.type = graph.type(result), .layout = {graph.layout(result).placement}});
  autograd.Seed(result, vjp.cotangent);
  TROUPE_RETURN_IF_ERROR(autograd.Propagate());
  for (Variable& variable : graph.variables) variable.gradient = autograd.Total(variable.value);
  std::erase_if(graph.nodes, [](const Node& node) { return node.role != Role::kBackward; });
  graph.outputs.clear();
  graph.metrics.clear();
  graph.effects.clear();
  return vjp;
}

}  // namespace troupe
