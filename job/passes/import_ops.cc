#include "job/passes/import_ops.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>

#include "base/nearest.h"
#include "job/graph/loop.h"
#include "job/kinds/movement.h"
#include "job/kinds/step.h"
#include "job/ops/checks.h"
#include "job/ops/job_op.h"
#include "job/ops/op_definition.h"
#include "job/passes/prune.h"

namespace troupe {
namespace {

namespace protobuf = google::protobuf;

// Null if the op names no kind.
const protobuf::FieldDescriptor* KindOf(const proto::Op& op) {
  return proto::Op::descriptor()->FindFieldByNumber(op.kind_case());
}

absl::StatusOr<const JobOp*> CheckedKind(const proto::Op& op) {
  if (KindOf(op) == nullptr) return Refusal("needs a kind, as in relu {}");
  const JobOp* definition = FindJobOp(op.kind_case());
  if (definition == nullptr) return Refusal("this op is not available in this version");
  const int outputs = definition->outputs != nullptr ? definition->outputs(op) : 1;
  if (op.output_size() != outputs) {
    return Refusal("needs ", outputs == 1 ? "one output" : absl::StrCat(outputs, " outputs"),
                   ", but has ", op.output_size());
  }
  const int least = definition->least_inputs;
  const int most = definition->most_inputs;
  if (op.input_size() < least || op.input_size() > most) {
    return Refusal("takes ", least, most == least ? "" : absl::StrCat(" to ", most),
                   most == 1 ? " input" : " inputs", ", but has ", op.input_size());
  }
  return definition;
}

absl::StatusOr<ValueIds> BuildOp(const proto::Op& op, const ValueIds& inputs, Builder& builder) {
  TROUPE_ASSIGN_OR_RETURN(const JobOp* definition, CheckedKind(op));
  TROUPE_ASSIGN_OR_RETURN(const ValueId first, definition->build(builder, inputs, op));
  ValueIds outputs(op.output_size());
  std::iota(outputs.begin(), outputs.end(), first);
  for (const ValueId output : outputs) TROUPE_RETURN_IF_ERROR(CheckType(builder.type(output)));
  return outputs;
}

absl::Status CheckBlockResults(const Loop& loop, const Builder& outer, const ValueIds& inputs) {
  const std::vector<NamedValue>& more = loop.condition.outputs;
  if (more.size() != 1 || loop.condition.type(more[0].value).dtype != DType::kBool ||
      ElementCount(loop.condition.shape(more[0].value)) != 1) {
    return Refusal("the condition must have one output, of one BOOL element");
  }
  if (loop.body.outputs.size() != loop.states) {
    return Refusal("the body must have ", loop.states, " outputs, one for each state, but has ",
                   loop.body.outputs.size());
  }
  for (int state = 0; state < loop.states; ++state) {
    const NamedValue& next = loop.body.outputs[state];
    const TensorType& type = loop.body.type(next.value);
    if (type.dtype == outer.type(inputs[state]).dtype && type.shape == outer.shape(inputs[state]))
      continue;
    return Refusal("the body turns the state ", Describe(outer, inputs[state]), " into '",
                   next.name, "' (", NameOf(type.dtype), " ", ToString(type.shape),
                   "), but a state must keep its type");
  }
  return absl::OkStatus();
}

}  // namespace

int Scope::AddOrigin(const std::string& where, std::string_view what, const std::string& name) {
  graph_.origins.push_back({absl::StrCat(where, ": ", what, " '", name, "'"), prefix_ + name});
  return static_cast<int>(graph_.origins.size()) - 1;
}

int Scope::AddOrigin(const std::string& where, const proto::Op& op) {
  return AddOrigin(where, KindOf(op) != nullptr ? KindOf(op)->name() : "op",
                   op.output().empty() ? "" : op.output(0));
}

absl::Status Scope::At(int origin, const absl::Status& status) const {
  // A refusal from inside a loop's block already says where it is.
  const std::string& where = graph_.origins[origin].description;
  return status.message().starts_with(where) ? status : Annotate(status, where);
}

absl::Status Scope::Define(const std::string& name, Tensor tensor) {
  if (name.empty()) return Refusal("needs a name");
  const auto [entry, added] = tensors_.emplace(name, std::move(tensor));
  if (added) return absl::OkStatus();
  return Refusal("the name '", name, "' is taken by ",
                 graph_.origins[entry->second.origin].description);
}

ValueId Scope::AddParameter(int index, const std::string& name, const TensorType& type) {
  Builder builder(graph_, {.placement = loop_placement_});
  const ValueId value = builder.Emit(ops::kParameter({type, index}));
  graph_.values[value].name = name;
  return value;
}

absl::StatusOr<ValueId> Scope::Use(const std::string& name) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    if (outer_ == nullptr) return Undefined(name);
    TROUPE_ASSIGN_OR_RETURN(const ValueId outside, outer_->Use(name));
    loop_inputs_->push_back(outside);
    const ValueId captured = AddParameter(static_cast<int>(loop_inputs_->size()) - 1, name,
                                          outer_->graph_.type(outside));
    tensors_[name] = {captured};
    return captured;
  }
  Tensor& tensor = found->second;
  if (tensor.wanted) {
    Builder builder(graph_, {.placement = tensor.wanted->placement, .origin = tensor.origin});
    tensor.value = builder.Emit(ops::kIdentity, {tensor.value});
    builder.last_node().required_sbp = std::move(tensor.wanted->sbp);
    graph_.values[tensor.value].name = name;
    tensor.wanted.reset();
  }
  return tensor.value;
}

absl::Status Scope::Undefined(const std::string& name) const {
  std::vector<std::string> known;
  for (const Origin& origin : graph_.origins) {
    if (origin.name == name) {
      return Refusal("'", name, "' is used before its definition at ", origin.description);
    }
    if (tensors_.contains(origin.name)) known.push_back(origin.name);
  }
  return Refusal("there is no tensor '", name, "'", SuggestNearest(name, known));
}

absl::StatusOr<const Placement*> Scope::PlacementOf(const proto::Op& op,
                                                    const ValueIds& inputs) const {
  const Placement* inherited =
      inputs.empty() ? loop_placement_ : graph_.layout(inputs[0]).placement;
  TROUPE_ASSIGN_OR_RETURN(const Placement* placement,
                          settings_.placements->Find(op.placement(), inherited));
  if (loop_placement_ == nullptr || placement == loop_placement_) return placement;
  return Refusal("must run on its loop's placement '", loop_placement_->name(), "', not on '",
                 op.placement(), "'");
}

absl::Status Scope::ImportOp(const proto::Op& op, int origin) {
  if (!op.formula().empty()) {
    TROUPE_ASSIGN_OR_RETURN(proto::Op resolved, settings_.sizes->Resolve(op));
    resolved.clear_formula();
    return ImportOp(resolved, origin);
  }
  if (op.has_custom_gradient() && outer_ != nullptr) return Refusal("cannot be used in a loop");
  ValueIds inputs;
  for (const std::string& name : op.input()) {
    TROUPE_ASSIGN_OR_RETURN(inputs.emplace_back(), Use(name));
  }
  TROUPE_ASSIGN_OR_RETURN(const Placement* placement, PlacementOf(op, inputs));
  Builder builder(graph_, {.placement = placement,
                           .origin = origin,
                           .recompute = op.recompute() && outer_ == nullptr,
                           .training = settings_.training,
                           .seed = settings_.seed});
  TROUPE_ASSIGN_OR_RETURN(const ValueIds outputs, op.has_while_loop()
                                                      ? ImportLoop(op, inputs, builder)
                                                      : BuildOp(op, inputs, builder));
  if (!op.sbp().empty()) {
    TROUPE_ASSIGN_OR_RETURN(Layout layout,
                            ImportLayout(op.sbp(), placement, graph_.type(outputs[0]), true, true));
    builder.last_node().required_sbp = std::move(layout.sbp);
  }
  for (int index = 0; index < outputs.size(); ++index) {
    graph_.values[outputs[index]].name = op.output(index);
    TROUPE_RETURN_IF_ERROR(Define(op.output(index), {outputs[index], origin}));
  }
  return absl::OkStatus();
}

absl::StatusOr<ValueIds> Scope::ImportLoop(const proto::Op& op, ValueIds inputs, Builder& builder) {
  const proto::While& written = op.while_loop();
  if (inputs.empty() || op.output_size() != op.input_size()) {
    return Refusal("needs an input and an output for each state, but has ", op.input_size(),
                   " and ", op.output_size());
  }
  if (written.max_iterations() < 1) return Refusal("needs max_iterations, of 1 or more");
  Loop loop{.states = op.input_size(), .max_iterations = written.max_iterations()};
  TROUPE_ASSIGN_OR_RETURN(loop.condition, ImportBlock(written.condition(), "condition", loop.states,
                                                      inputs, builder.context()));
  TROUPE_ASSIGN_OR_RETURN(
      loop.body, ImportBlock(written.body(), "body", loop.states, inputs, builder.context()));
  TROUPE_RETURN_IF_ERROR(CheckBlockResults(loop, builder, inputs));

  builder.EmitLoop(std::move(loop), std::move(inputs));
  ValueIds outputs = builder.last_node().outputs;
  outputs.pop_back();
  // Carries the op's sbp.
  graph_.values[outputs[0]].name = op.output(0);
  outputs[0] = builder.Emit(ops::kIdentity, {outputs[0]});
  return outputs;
}

absl::StatusOr<Graph> Scope::ImportBlock(const proto::Block& block, std::string_view role,
                                         int states, ValueIds& loop_inputs,
                                         const Builder::Context& loop) {
  if (block.input_size() != states) {
    return Refusal("the ", role, " must have ", states, " inputs, one for each state, but has ",
                   block.input_size());
  }
  const Origin& origin = graph_.origins[loop.origin];
  const std::string where = absl::StrCat(origin.description, ": ", role);
  Graph graph{.origins = {{where, origin.name}}};
  Scope scope(graph, settings_);
  scope.outer_ = this;
  scope.loop_placement_ = loop.placement;
  scope.loop_inputs_ = &loop_inputs;
  // Ops of the same name in two loops draw different random numbers.
  scope.prefix_ = origin.name + "/";
  for (int state = 0; state < states; ++state) {
    const ValueId value =
        scope.AddParameter(state, block.input(state), graph_.type(loop_inputs[state]));
    TROUPE_RETURN_IF_ERROR(scope.At(0, scope.Define(block.input(state), {value})));
  }
  for (const proto::Op& op : block.op()) {
    const int index = scope.AddOrigin(where, op);
    TROUPE_RETURN_IF_ERROR(scope.At(index, scope.ImportOp(op, index)));
  }
  for (const std::string& name : block.output()) {
    const absl::StatusOr<ValueId> value = scope.Use(name);
    TROUPE_RETURN_IF_ERROR(scope.At(0, value.status()));
    graph.outputs.push_back({name, *value});
  }
  Prune(graph);
  return graph;
}

}  // namespace troupe
