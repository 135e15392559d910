// Runs the compiler's passes on the graph of one op.

#include <algorithm>
#include <iterator>
#include <utility>

#include "api/internal/op.h"
#include "api/internal/state.h"
#include "job/kinds/movement.h"
#include "job/kinds/step.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/job_op.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/passes/autograd.h"
#include "job/passes/choose_layouts.h"
#include "job/passes/expand.h"
#include "job/passes/prune.h"

namespace troupe::api {
namespace {

absl::StatusOr<ValueId> BuildOp(const Op& op, const Location& location, uint64_t seed,
                                troupe::Graph& graph) {
  const JobOp& definition = *FindJobOp(op.kind);
  const auto count = static_cast<int>(op.inputs.size());
  if (count < definition.least_inputs || count > definition.most_inputs) {
    return Refusal("takes ", definition.least_inputs, " to ", definition.most_inputs,
                   " inputs, but has ", count);
  }
  ValueIds inputs;
  for (const Tensor& input : op.inputs) {
    const std::string& name = input.state()->name;
    inputs.push_back(AddVariable(graph, SpecOf(input),
                                 name.empty() ? absl::StrCat("input ", inputs.size()) : name));
    graph.variables.back().trained = input.requires_grad();
  }
  Builder builder(graph, {.placement = location.mesh(), .training = true, .seed = seed});
  proto::Op written;
  op.WriteKind(written);
  TROUPE_ASSIGN_OR_RETURN(const ValueId result, definition.build(builder, inputs, written));
  TROUPE_ASSIGN_OR_RETURN(const SpecPointer spec,
                          ParseSpec(graph.type(result), location, op.written_sbp));
  builder.last_node().required_sbp =
      op.written_sbp.empty() ? Sbps(op.sbp.begin(), op.sbp.end()) : spec->layout.sbp;
  return result;
}

// Also adds the forward values that the backward pass reads to the outputs of `forward`.
absl::StatusOr<std::shared_ptr<Derivative>> Differentiate(troupe::Graph& forward, ValueId result) {
  TROUPE_ASSIGN_OR_RETURN(Vjp vjp, VjpOf(forward, result));
  auto derivative = std::make_shared<Derivative>();
  derivative->result = result;
  derivative->result_gradient = vjp.cotangent;
  troupe::Graph& graph = derivative->graph = std::move(vjp.graph);
  for (int index = 0; index < graph.variables.size(); ++index) {
    if (graph.variables[index].gradient == kNoValue) continue;
    derivative->wanted.push_back(index);
    graph.outputs.push_back({"", graph.variables[index].gradient});
  }
  if (derivative->wanted.empty()) return nullptr;
  graph.variables.clear();
  ExpandOps(graph);
  Prune(graph);

  const std::vector<int> uses = UseCounts(graph);
  for (ValueId value = 0; value < forward.values.size(); ++value) {
    if (uses[value] == 0) continue;
    forward.outputs.push_back({"", value});
    graph.variables.push_back({.names = {""}, .value = value});
  }
  return derivative;
}

// Makes the forward values sources of the backward graph. Those that it does not read are there
// too, because a gradient follows the layout of its tensor.
void AdoptLayouts(const troupe::Graph& forward, Derivative& derivative) {
  troupe::Graph& graph = derivative.graph;
  std::map<ValueId, ValueId> held_by = {{derivative.result, forward.outputs[0].value}};
  for (const Variable& input : forward.variables) held_by[input.value] = input.value;
  for (size_t index = 0; index < graph.variables.size(); ++index) {
    held_by[graph.variables[index].value] = forward.outputs[index + 1].value;
  }
  for (const auto& [value, holder] : held_by) {
    const Layout& layout = graph.values[value].layout = forward.layout(holder);
    graph.nodes.insert(graph.nodes.begin(), {.op = ops::kVariable({graph.type(value)}),
                                             .outputs = {value},
                                             .placement = layout.placement});
  }
}

}  // namespace

std::string_view Op::name() const {
  return proto::Op::descriptor()->FindFieldByNumber(kind)->name();
}

void Op::WriteKind(proto::Op& written) const {
  google::protobuf::Message* field = proto::Op::GetReflection()->MutableMessage(
      &written, proto::Op::descriptor()->FindFieldByNumber(kind));
  if (attributes != nullptr) field->CopyFrom(*attributes);
}

absl::StatusOr<Inference> Infer(const Op& op, const Location& location, bool differentiates,
                                const std::string& name, uint64_t seed) {
  Inference inference{.locations = {location}};
  for (const Tensor& input : op.inputs) inference.locations.push_back(SpecOf(input).location);
  troupe::Graph& graph = inference.graph;
  graph.origins.push_back({std::string(op.name()), name});
  TROUPE_ASSIGN_OR_RETURN(const ValueId result, BuildOp(op, location, seed, graph));
  graph.outputs.push_back({"", result});
  if (differentiates && IsFloat(graph.type(result).dtype)) {
    TROUPE_ASSIGN_OR_RETURN(inference.derivative, Differentiate(graph, result));
  }
  ExpandOps(graph);
  Prune(graph);
  ChooseLayouts(graph);
  if (inference.derivative != nullptr) {
    AdoptLayouts(graph, *inference.derivative);
    inference.derivative->locations = inference.locations;
  }
  return inference;
}

troupe::Graph Derivative::For(const TensorSpec& gradient, bool from_data) const {
  // The nodes must be in an order that can run: the saved values and the given gradient first.
  troupe::Graph backward = graph;
  std::deque<Node> ops;
  backward.DrainNodes([&](Node node) {
    (node.role == Role::kBackward ? ops : backward.nodes).push_back(std::move(node));
  });
  const ValueId given = AddVariable(backward, gradient, "the gradient");
  Builder builder(backward, {.placement = graph.layout(result).placement, .role = Role::kBackward});
  builder.Emit(ops::kIdentity, {given});
  builder.last_node().outputs = {result_gradient};
  // As in the compiler, an activation's gradient takes the activation's layout.
  if (from_data) builder.last_node().gradient_of = result;
  std::ranges::move(ops, std::back_inserter(backward.nodes));
  ChooseLayouts(backward);
  return backward;
}

}  // namespace troupe::api
