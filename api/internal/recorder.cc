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

absl::StatusOr<Recording> Recorder::Build(const GraphOptions& options,
                                          const std::vector<FormPointer>& inputs,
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

absl::StatusOr<Tensor> Recorder::AddInput(size_t index, const FormPointer& form) {
  const Input declared = index < options_.inputs.size() ? options_.inputs[index] : Input();
  proto::Input& input = *job_.add_input();
  if (!declared.format.empty()) {
    TROUPE_ASSIGN_OR_RETURN(const JobFile parsed,
                            ParseJob(absl::StrCat("input { ", declared.format, "\n}"),
                                     absl::StrCat("the format of input ", index)));
    input = parsed.job.input(0);
  }
  input.set_name(names_.Take(declared.name.empty() ? absl::StrCat("input", index) : declared.name));
  if (!declared.file.empty()) input.add_file(declared.file);
  if (!declared.evaluation_file.empty()) input.add_evaluation_file(declared.evaluation_file);
  WriteType(form->type, input);
  TROUPE_RETURN_IF_ERROR(Annotate(Place(form->site, form->layout.sbp, input), input.name()));
  return NewLazy(form, input.name());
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
      recording_.loss = WithoutPartial(FormOf(output));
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

absl::StatusOr<Tensor> Recorder::Record(const Op& op, const Site& site) {
  const Context& context = Context::Current();
  TROUPE_ASSIGN_OR_RETURN(const Inference inference, Infer(op, site, false, "", 0));
  FormPointer form = FormOf(inference.graph, inference.graph.outputs[0].value, inference.sites);
  proto::Op written;
  for (const Tensor& input : op.inputs) {
    TROUPE_ASSIGN_OR_RETURN(*written.add_input(), NameOf(input));
  }
  TROUPE_RETURN_IF_ERROR(
      Place(site, op.written_sbp.empty() ? std::vector<Sbp>() : form->layout.sbp, written));
  written.add_output(names_.Take(context.Path(op.name())));
  written.set_recompute(!context.scopes.empty() && context.scopes.back().options.recompute);
  op.WriteKind(written);
  Tensor result = NewLazy(std::move(form), written.output(0));
  *job_.add_op() = std::move(written);

  if (op.kind == proto::Op::kStopGradient || !IsFloat(result.dtype()) ||
      std::ranges::none_of(op.inputs, &Tensor::requires_grad)) {
    return result;
  }
  if (!context.gradients_enabled) return Record({proto::Op::kStopGradient, {&result, 1}}, site);
  result.state()->requires_grad = true;
  return result;
}

void Recorder::KeepLastOp() {
  if (!job_.op().empty()) job_.mutable_op()->rbegin()->set_recompute(false);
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

absl::StatusOr<std::string> Recorder::NameOf(const Tensor& tensor) {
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
  if (std::ranges::any_of(FormOf(tensor).layout.sbp, &Sbp::is_partial)) {
    return Refusal("cannot capture '", known.names[0], "', which is ", tensor.sbp(),
                   "; give it to the graph as an input, or sum it first with to_global");
  }
  OptimizerState::Parameter* trained =
      options_.optimizer ? options_.optimizer->state().Find(tensor) : nullptr;
  proto::Variable root = trained != nullptr ? trained->settings : proto::Variable();
  TROUPE_RETURN_IF_ERROR(Place(FormOf(tensor).site, Writable(FormOf(tensor))->layout.sbp, root));
  WriteType(FormOf(tensor).type, root);
  root.set_frozen(trained == nullptr || !tensor.requires_grad());
  if (const std::optional<Init>& init = tensor.state()->init; init && init->is_normal) {
    root.mutable_init()->mutable_normal()->set_std(init->value);
  } else if (init) {
    root.mutable_init()->set_constant(init->value);
  }
  for (const std::string& name : known.names) {
    proto::Variable& variable = *job_.add_variable();
    if (known.variable.empty()) variable = root;
    variable.set_name(names_.Take(name));
    variable.set_tied_to(known.variable);
    if (known.variable.empty()) known.variable = variable.name();
    recording_.variables.emplace_back(variable.name(), tensor);
  }
  return absl::OkStatus();
}

// A job of local tensors names no layout, which leaves that to the flags of `troupe run`.
template <typename Message>
absl::Status Recorder::Place(const Site& site, const std::vector<Sbp>& sbp, Message& message) {
  std::vector<Site>& sites = recording_.sites;
  if (!sites.empty() && !sites[0].SharesEngineWith(site)) {
    return Refusal("is ", site.description(), ", but the graph's first tensor is ",
                   sites[0].description());
  }
  const bool is_new = std::ranges::find(sites, site) == sites.end();
  if (is_new) sites.push_back(site);
  if (!site.is_global()) return absl::OkStatus();
  const Placement& placement = *site.placement();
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

Tensor Recorder::NewLazy(FormPointer form, std::string name) {
  Tensor tensor = NewTensor({std::move(form)});
  tensor.state()->name = std::move(name);
  tensor.state()->recorder = weak_from_this();
  return tensor;
}

}  // namespace troupe::api
