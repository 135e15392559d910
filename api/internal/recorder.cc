#include "api/internal/recorder.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/cleanup/cleanup.h"
#include "api/internal/optimizer_state.h"

namespace troupe::api {
namespace {

template <typename Message>
void WriteType(const TensorType& type, Message& message) {
  message.set_dtype(static_cast<proto::DType>(type.dtype));
  message.mutable_shape()->Assign(type.shape.begin(), type.shape.end());
}

}  // namespace

Recorder::Recorder(const GraphOptions& options) : options_(options) {
  blocks_.push_back({.ops = job_.mutable_op()});
}

absl::StatusOr<Recording> Recorder::Build(const GraphOptions& options,
                                          const std::vector<SpecPointer>& inputs,
                                          const std::function<Tensors(const Tensors&)>& build) {
  Context& context = Context::Current();
  const auto recorder = std::make_shared<Recorder>(options);
  Tensors lazy;
  for (size_t index = 0; index < inputs.size(); ++index) {
    TROUPE_ASSIGN_OR_RETURN(lazy.emplace_back(), recorder->AddInput(index, inputs[index]));
  }
  // What is built must not depend on where the graph happens to be called first.
  std::vector<ScopeFrame> scopes = std::exchange(context.scopes, {});
  const bool gradients_enabled = std::exchange(context.gradients_enabled, true);
  context.recorder = recorder;
  const absl::Cleanup restore = [&] {
    context.recorder = nullptr;
    context.gradients_enabled = gradients_enabled;
    context.scopes = std::move(scopes);
  };
  TROUPE_RETURN_IF_ERROR(recorder->AddOutputs(build(lazy)));
  recorder->AddSettings();
  return std::move(recorder->recording_);
}

absl::StatusOr<Tensor> Recorder::AddInput(size_t index, const SpecPointer& spec) {
  const Input declared = index < options_.inputs.size() ? options_.inputs[index] : Input();
  proto::Input& input = *job_.add_input();
  if (!declared.format.empty()) {
    TROUPE_ASSIGN_OR_RETURN(const JobFile parsed,
                            ParseJob(absl::StrCat("input { ", declared.format, "\n}"),
                                     absl::StrCat("the format of input ", index)));
    input = parsed.job.input(0);
  }
  input.set_name(blocks_.front().names.Take(declared.name.empty() ? absl::StrCat("input", index)
                                                                  : declared.name));
  if (!declared.file.empty()) input.add_file(declared.file);
  if (!declared.evaluation_file.empty()) input.add_evaluation_file(declared.evaluation_file);
  WriteType(spec->type, input);
  TROUPE_RETURN_IF_ERROR(Annotate(Place(spec->location, spec->layout.sbp, input), input.name()));
  return NewLazy(spec, input.name());
}

absl::Status Recorder::AddOutputs(const Tensors& outputs) {
  if (outputs.empty()) return Refusal("build must return a tensor");
  for (const Tensor& output : outputs) {
    TROUPE_RETURN_IF_ERROR(output.status());
    TROUPE_ASSIGN_OR_RETURN(const std::string name, NameOf(output));
    if (options_.optimizer && recording_.outputs.empty()) {
      const auto is_trained = [](const proto::Variable& variable) {
        return variable.tied_to().empty() && !variable.frozen();
      };
      if (!output.requires_grad() || std::ranges::none_of(job_.variable(), is_trained)) {
        return Refusal("the loss '", name, "' has no gradient for the optimiser's parameters");
      }
      recording_.loss = WithoutPartial(SpecOf(output));
    } else if (std::ranges::find(job_.output(), name) == job_.output().end()) {
      job_.add_output(name);
    }
    recording_.outputs.push_back(name);
  }
  return absl::OkStatus();
}

void Recorder::AddSettings() {
  recording_.file.name = options_.name;
  job_.set_name(options_.name);
  job_.set_seed(Context::Current().global_draws.seed);
  if (!options_.optimizer) return;
  proto::Train& train = *job_.mutable_train() = options_.optimizer->state().train;
  train.set_loss(recording_.outputs[0]);
  train.set_steps(options_.steps);
  train.set_shuffle(options_.shuffle);
  if (options_.micro_batches != 1) train.set_micro_batches(options_.micro_batches);
  train.set_zero(options_.zero);
  train.set_precision(options_.precision);
  const auto has_files = [](const proto::Input& input) { return !input.evaluation_file().empty(); };
  if (options_.held_out_fraction != 0 || std::ranges::any_of(job_.input(), has_files)) {
    job_.mutable_evaluation()->set_every(options_.evaluate_every);
    job_.mutable_evaluation()->set_held_out_fraction(options_.held_out_fraction);
  }
}

absl::StatusOr<Tensor> Recorder::Record(const Op& op, const Location& location) {
  const Context& context = Context::Current();
  TROUPE_ASSIGN_OR_RETURN(const Inference inference, Infer(op, location, false, "", 0));
  SpecPointer spec = SpecOf(inference.graph, inference.graph.outputs[0].value, inference.locations);
  proto::Op written;
  for (const Tensor& input : op.inputs) {
    TROUPE_ASSIGN_OR_RETURN(*written.add_input(), NameOf(input));
  }
  TROUPE_RETURN_IF_ERROR(
      Place(location, op.written_sbp.empty() ? Sbps() : spec->layout.sbp, written));
  written.add_output(blocks_.back().names.Take(context.Path(op.name())));
  written.set_recompute(!context.scopes.empty() && context.scopes.back().options.recompute);
  op.WriteKind(written);
  Tensor result = NewLazy(std::move(spec), written.output(0));
  blocks_.back().ops->Add(std::move(written));

  if (op.kind == proto::Op::kStopGradient || !IsFloat(result.dtype()) ||
      std::ranges::none_of(op.inputs, &Tensor::requires_grad)) {
    return result;
  }
  return RequireGradient(std::move(result), location);
}

absl::StatusOr<Tensor> Recorder::RequireGradient(Tensor result, const Location& location) {
  if (!Context::Current().gradients_enabled)
    return Record({proto::Op::kStopGradient, {&result, 1}}, location);
  result.state()->requires_grad = true;
  return result;
}

absl::StatusOr<Tensors> Recorder::RecordLoop(const LoopCondition& condition, const LoopBody& body,
                                             const Tensors& state, int64_t max_iterations,
                                             const Location& location) {
  const Context& context = Context::Current();
  OpNames& names = blocks_.back().names;
  const std::string name = names.Take(context.Path("while_loop"));
  proto::Op written;
  for (const Tensor& first : state) {
    TROUPE_ASSIGN_OR_RETURN(*written.add_input(), NameOf(first));
    const int index = written.output_size();
    written.add_output(index == 0 ? name
                                  : names.Take(context.Path(absl::StrCat("while_loop.", index))));
  }
  TROUPE_RETURN_IF_ERROR(Place(location, {}, written));
  written.set_recompute(!context.scopes.empty() && context.scopes.back().options.recompute);
  proto::While& loop = *written.mutable_while_loop();
  loop.set_max_iterations(max_iterations);
  const auto goes_on = [&](const Tensors& now) { return Tensors{condition(now)}; };
  bool has_gradient = false;
  TROUPE_RETURN_IF_ERROR(RecordBlock(names.InBlock(name, "condition"), state, goes_on,
                                     *loop.mutable_condition(), has_gradient));
  // This replaces the condition's answer, because no gradient flows through the condition.
  TROUPE_RETURN_IF_ERROR(
      RecordBlock(names.InBlock(name, "body"), state, body, *loop.mutable_body(), has_gradient));
  has_gradient |= std::ranges::any_of(state, &Tensor::requires_grad);

  Tensors results;
  for (int index = 0; index < state.size(); ++index) {
    results.push_back(NewLazy(WithoutPartial(SpecOf(state[index])), written.output(index)));
  }
  blocks_.back().ops->Add(std::move(written));
  for (Tensor& result : results) {
    if (!has_gradient || !IsFloat(result.dtype())) continue;
    TROUPE_ASSIGN_OR_RETURN(result, RequireGradient(result, location));
  }
  return results;
}

absl::Status Recorder::RecordBlock(const OpNames& names, const Tensors& state,
                                   const LoopBody& function, proto::Block& written,
                                   bool& reads_trained) {
  Block& block = blocks_.emplace_back(Block{++loop_blocks_, written.mutable_op(), names});
  const absl::Cleanup close = [this] { blocks_.pop_back(); };
  Tensors parameters;
  for (const Tensor& first : state) {
    written.add_input(block.names.Take("state"));
    parameters.push_back(NewLazy(WithoutPartial(SpecOf(first)), *written.input().rbegin()));
    // Whether a state has a gradient is known only once the body is recorded, so assume that it
    // has.
    parameters.back().state()->requires_grad = IsFloat(first.dtype());
  }
  for (const Tensor& result : function(parameters)) {
    TROUPE_RETURN_IF_ERROR(result.status());
    TROUPE_ASSIGN_OR_RETURN(*written.add_output(), NameOf(result));
  }
  reads_trained = block.reads_trained;
  return absl::OkStatus();
}

void Recorder::KeepLastOp() {
  auto& ops = *blocks_.back().ops;
  if (!ops.empty()) ops.rbegin()->set_recompute(false);
}

void Recorder::LearnNames(const std::shared_ptr<ModuleState>& module) {
  if (module == nullptr) return;
  // A model that died during the build may have left its address to another.
  std::weak_ptr<ModuleState>& member = models_[&module->Root()];
  if (!member.expired()) return;
  member = module;
  for (auto& [name, tensor] : module->Root().Tensors(true)) {
    Known& known = known_[tensor.state().get()];
    known.tensor = std::move(tensor);
    known.names.push_back(std::move(name));
  }
}

// The name by which the innermost open block reads the tensor.
absl::StatusOr<std::string> Recorder::NameOf(const Tensor& tensor) {
  TROUPE_ASSIGN_OR_RETURN(std::string name, JobNameOf(tensor));
  auto block = std::ranges::find(blocks_, tensor.state()->block, &Block::id);
  if (block == blocks_.end()) {
    return Refusal("'", name, "' was made inside a while_loop; carry it out in the loop's state");
  }
  while (++block != blocks_.end()) {
    block->reads_trained |= tensor.requires_grad();
    if (!name.starts_with(block->names.prefix())) continue;
    return Refusal("a while_loop cannot read '", name, "', because names that start with '",
                   block->names.prefix(), "' are the loop's own");
  }
  return name;
}

absl::StatusOr<std::string> Recorder::JobNameOf(const Tensor& tensor) {
  const TensorState& state = *tensor.state();
  if (tensor.is_lazy()) {
    if (state.recorder.lock().get() == this) return state.name;
    return Refusal("'", state.name, "' is a lazy tensor from another build");
  }
  LearnNames(state.owner.lock());
  Known& known = known_[&state];
  known.tensor = tensor;
  if (known.variable.empty()) TROUPE_RETURN_IF_ERROR(Capture(known));
  return known.variable;
}

absl::Status Recorder::Capture(Known& known) {
  const Tensor& tensor = known.tensor;
  if (known.names.empty()) known.names.push_back(Context::Current().Path("captured"));
  if (std::ranges::any_of(SpecOf(tensor).layout.sbp, &Sbp::is_partial)) {
    return Refusal("cannot capture '", known.names[0], "', which is ", tensor.sbp(),
                   "; give it to the graph as an input, or sum it first with to_global");
  }
  OptimizerState::Parameter* trained =
      options_.optimizer ? options_.optimizer->state().Find(tensor) : nullptr;
  proto::Variable root = trained != nullptr ? trained->settings : proto::Variable();
  TROUPE_RETURN_IF_ERROR(
      Place(SpecOf(tensor).location, Writable(SpecOf(tensor))->layout.sbp, root));
  WriteType(SpecOf(tensor).type, root);
  root.set_frozen(trained == nullptr || !tensor.requires_grad());
  if (const std::optional<Init>& init = tensor.state()->init; init && init->is_normal) {
    root.mutable_init()->mutable_normal()->set_std(init->value);
  } else if (init) {
    root.mutable_init()->set_constant(init->value);
  }
  for (const std::string& name : known.names) {
    proto::Variable& variable = *job_.add_variable();
    if (known.variable.empty()) variable = root;
    variable.set_name(blocks_.front().names.Take(name));
    variable.set_tied_to(known.variable);
    if (known.variable.empty()) known.variable = variable.name();
    recording_.variables.emplace_back(variable.name(), tensor);
  }
  return absl::OkStatus();
}

// A job of local tensors names no layout, which leaves that to the flags of `troupe run`.
template <typename Message>
absl::Status Recorder::Place(const Location& location, const Sbps& sbp, Message& message) {
  std::vector<Location>& locations = recording_.locations;
  if (!locations.empty() && !locations[0].SharesEngineWith(location)) {
    return Refusal("is ", location.description(), ", but the graph's first tensor is ",
                   locations[0].description());
  }
  const bool is_new = std::ranges::find(locations, location) == locations.end();
  if (is_new) locations.push_back(location);
  if (!location.is_global()) return absl::OkStatus();
  const Placement& placement = *location.placement();
  if (is_new) {
    proto::Placement& written = *job_.add_placement();
    written.set_name(placement.name());
    written.mutable_ranks()->Assign(placement.ranks().begin(), placement.ranks().end());
    written.mutable_mesh()->Assign(placement.mesh().begin(), placement.mesh().end());
    if (placement.is_cuda()) written.set_device("cuda");
  }
  message.set_placement(placement.name());
  message.set_sbp(ToString(sbp));
  return absl::OkStatus();
}

Tensor Recorder::NewLazy(SpecPointer spec, std::string name) {
  Tensor tensor = NewTensor({std::move(spec)});
  tensor.state()->name = std::move(name);
  tensor.state()->recorder = weak_from_this();
  tensor.state()->block = blocks_.back().id;
  return tensor;
}

}  // namespace troupe::api
