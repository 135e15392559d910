#include "api/optimizer.h"

#include <algorithm>

#include "api/creation.h"
#include "api/internal/context.h"
#include "api/internal/op.h"
#include "api/internal/optimizer_state.h"
#include "api/internal/program.h"
#include "api/internal/state.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/step.h"
#include "job/ops/registry.h"
#include "job/passes/check_settings.h"
#include "job/passes/optimizer.h"
#include "job/passes/results.h"

namespace troupe::api {
namespace {

using Parameter = OptimizerState::Parameter;

void WriteCommon(double clip_norm, const Schedule& schedule, proto::Train& train) {
  train.set_clip_norm(clip_norm);
  proto::Schedule written;
  written.set_warmup_steps(schedule.warmup_steps);
  written.set_decay(static_cast<proto::Schedule::Decay>(schedule.decay));
  written.set_final_lr(schedule.final_lr);
  written.set_decay_steps(schedule.decay_steps);
  if (written.ByteSizeLong() > 0) *train.mutable_schedule() = written;
}

// The end of a compiled step. Its variables are the parameters, their gradients, and their moments.
absl::StatusOr<troupe::Graph> UpdateGraph(const proto::Job& job,
                                          const std::vector<Parameter*>& parameters) {
  TROUPE_RETURN_IF_ERROR(CheckSettings(job));
  const Location& location = SpecOf(parameters[0]->tensor).location;
  troupe::Graph graph;
  graph.all_ranks =
      (location.is_global() ? Location(Placement::all(location.is_cuda() ? "cuda" : "cpu"))
                            : location)
          .mesh();
  for (const Parameter* parameter : parameters) AddVariable(graph, SpecOf(parameter->tensor), "");
  for (int index = 0; index < parameters.size(); ++index) {
    const ValueId gradient = AddVariable(graph, SpecOf(parameters[index]->tensor), "");
    Variable& variable = graph.variables[index];
    variable.job_index = index;
    variable.trained = true;
    variable.gradient = gradient;
  }
  AddGradientNorms(graph);
  const size_t summary_start = graph.nodes.size();
  AddUpdates(graph, job, AddSummary(graph));
  // An eager op reports its own faults, and nobody else reads the summary.
  std::erase_if(graph.nodes, [](const Node& node) { return node.Is(ops::kReport); });
  for (Node& node : std::span(graph.nodes).subspan(summary_start)) {
    if (node.Is(ops::kReadFault, ops::kReadStop)) node.op = ops::kConstant({});
    if (!node.Is(ops::kOptimizerState)) continue;
    node.op = ops::kVariable(node.op.As<ops::Source>());
    graph.variables.push_back({.names = {""}, .value = node.outputs[0]});
  }
  return graph;
}

absl::Status Step(OptimizerState& state) {
  Context& context = Context::Current();
  TROUPE_RETURN_IF_ERROR(state.status);
  if (context.recorder != nullptr) return Refusal("a graph makes its own; give it the optimiser");
  proto::Job job;
  *job.mutable_train() = state.train;
  job.mutable_train()->set_loss("loss");
  std::vector<Parameter*> parameters;
  std::string key = "update";
  for (Parameter& parameter : state.parameters) {
    if (!parameter.tensor.requires_grad() || !parameter.tensor.grad().defined()) continue;
    parameters.push_back(&parameter);
    *job.add_variable() = parameter.settings;
    key += SpecOf(parameter.tensor).key;
  }
  if (parameters.empty()) return Refusal("no parameter has a gradient; call backward() first");
  key += job.SerializeAsString();

  const Location location = SpecOf(parameters[0]->tensor).location;
  std::vector<const Data*> variables(2 * parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    const Tensor& tensor = parameters[index]->tensor;
    if (!SpecOf(tensor).location.SharesEngineWith(location)) {
      return Refusal("one parameter is ", location.description(), ", but another is ",
                     SpecOf(tensor).location.description());
    }
    TROUPE_ASSIGN_OR_RETURN(variables[index], DataOf(tensor));
    TROUPE_ASSIGN_OR_RETURN(variables[parameters.size() + index], DataOf(tensor.grad()));
    if (std::ranges::any_of(SpecOf(tensor).layout.sbp, &Sbp::is_partial)) {
      return Refusal("cannot update a parameter that is ", tensor.sbp());
    }
  }
  TROUPE_ASSIGN_OR_RETURN(Engine* const engine, context.EngineFor(location));
  const auto compile = [&]() -> absl::StatusOr<std::shared_ptr<Program>> {
    TROUPE_ASSIGN_OR_RETURN(const troupe::Graph graph, UpdateGraph(job, parameters));
    return Program::Compile(*engine, graph, {});
  };
  TROUPE_ASSIGN_OR_RETURN(const std::shared_ptr<Program> program, engine->Cached(key, compile));
  const size_t moments = program->variable_count() / parameters.size() - 2;
  for (Parameter* parameter : parameters) {
    for (size_t index = 0; index < moments; ++index) {
      TROUPE_ASSIGN_OR_RETURN(const Tensor moment,
                              parameter->Moment(index, parameter->tensor.state()->data.spec));
      TROUPE_ASSIGN_OR_RETURN(variables.emplace_back(), DataOf(moment));
    }
  }
  TROUPE_RETURN_IF_ERROR(program->Run(*engine, variables, {state.steps}).status());
  ++state.steps;
  context.GeneratorFor(location).NextStep();
  return absl::OkStatus();
}

// The count of steps, then the moments, which are named by their parameter's place in the list.
absl::StatusOr<StateDict> StoredState(OptimizerState& state) {
  TROUPE_RETURN_IF_ERROR(state.status);
  if (state.parameters.empty()) return Refusal("the optimiser has no parameters");
  const TensorOptions beside = state.parameters[0].tensor.options();
  StateDict stored = {{"steps", from_values<int64_t>({state.steps}, {}, beside)}};
  const size_t moments = state.train.has_adamw() ? 2 : state.train.sgd().momentum() != 0 ? 1 : 0;
  for (size_t place = 0; place < state.parameters.size(); ++place) {
    Parameter& parameter = state.parameters[place];
    for (size_t index = 0; index < moments; ++index) {
      SpecPointer spec = WithoutPartial(SpecOf(parameter.tensor));
      // A moment that ZeRO has split stays so.
      if (index < parameter.moments.size() &&
          SpecOf(parameter.moments[index]).location == spec->location) {
        spec = parameter.moments[index].state()->data.spec;
      }
      TROUPE_ASSIGN_OR_RETURN(Tensor moment, parameter.Moment(index, spec));
      stored.emplace_back(absl::StrCat(place, ".moment", index + 1), std::move(moment));
    }
  }
  return stored;
}

template <typename Change>
absl::Status ChangeSettings(OptimizerState& state, const Tensor& tensor, Change change) {
  Parameter* parameter = state.Find(tensor);
  if (parameter == nullptr) return Refusal("the tensor is not one of the optimiser's parameters");
  proto::Variable settings = parameter->settings;
  change(settings);
  TROUPE_RETURN_IF_ERROR(CheckVariable(settings));
  parameter->settings = std::move(settings);
  ++state.revision;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Tensor> OptimizerState::Parameter::Moment(size_t index, const SpecPointer& spec) {
  if (index == moments.size()) moments.push_back(Deferred(spec, Init::constant(0)));
  TROUPE_RETURN_IF_ERROR(Redistribute(moments[index], spec));
  return moments[index];
}

Parameter* OptimizerState::Find(const Tensor& tensor) {
  const auto found = places.find(tensor.state().get());
  return found == places.end() ? nullptr : &parameters[found->second];
}

Optimizer::Optimizer(const Tensors& parameters) : state_(std::make_shared<OptimizerState>()) {
  for (const Tensor& tensor : parameters) {
    state_->status.Update(tensor.status());
    if (tensor.ok() && (tensor.is_lazy() || tensor.state()->producer != nullptr)) {
      state_->status.Update(Refusal("cannot optimise a tensor that a recorded op has made"));
    }
    if (state_->places.emplace(tensor.state().get(), state_->parameters.size()).second) {
      state_->parameters.push_back({tensor});
    }
  }
}

Optimizer Optimizer::sgd(const Tensors& parameters, const SgdOptions& options) {
  Optimizer optimizer(parameters);
  WriteCommon(options.clip_norm, options.schedule, optimizer.state_->train);
  proto::Sgd& sgd = *optimizer.state_->train.mutable_sgd();
  sgd.set_lr(options.lr);
  sgd.set_momentum(options.momentum);
  sgd.set_weight_decay(options.weight_decay);
  return optimizer;
}

Optimizer Optimizer::adamw(const Tensors& parameters, const AdamWOptions& options) {
  Optimizer optimizer(parameters);
  WriteCommon(options.clip_norm, options.schedule, optimizer.state_->train);
  proto::AdamW& adamw = *optimizer.state_->train.mutable_adamw();
  adamw.set_lr(options.lr);
  adamw.set_beta1(options.beta1);
  adamw.set_beta2(options.beta2);
  adamw.set_eps(options.eps);
  adamw.set_weight_decay(options.weight_decay);
  return optimizer;
}

absl::Status Optimizer::step() const { return Annotate(Step(*state_), "step"); }

void Optimizer::zero_grad() const {
  for (const Parameter& parameter : state_->parameters) parameter.tensor.zero_grad();
}

int64_t Optimizer::steps() const { return state_->steps; }

absl::Status Optimizer::save(const std::string& path) const {
  TROUPE_ASSIGN_OR_RETURN(const StateDict stored, StoredState(*state_));
  return api::save(stored, path);
}

absl::Status Optimizer::load(const std::string& path) const {
  TROUPE_ASSIGN_OR_RETURN(const StateDict stored, StoredState(*state_));
  TROUPE_RETURN_IF_ERROR(api::load(stored, path));
  const Tensor& count = stored[0].second;
  TROUPE_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, count.values<int64_t>());
  if (steps[0] < 0) return Refusal("load: ", path, " has ", steps[0], " steps");
  Generator& generator = Context::Current().GeneratorFor(SpecOf(count).location);
  generator.step = state_->steps = steps[0];
  generator.ops = {};
  return absl::OkStatus();
}

void Optimizer::set_lr(double lr) const {
  proto::Train& train = state_->train;
  train.has_sgd() ? train.mutable_sgd()->set_lr(lr) : train.mutable_adamw()->set_lr(lr);
  ++state_->revision;
}

absl::Status Optimizer::set_weight_decay(const Tensor& parameter, double weight_decay) const {
  return ChangeSettings(*state_, parameter, [&](proto::Variable& settings) {
    settings.set_weight_decay(weight_decay);
  });
}

absl::Status Optimizer::set_lr_scale(const Tensor& parameter, double scale) const {
  return ChangeSettings(*state_, parameter,
                        [&](proto::Variable& settings) { settings.set_lr_scale(scale); });
}

}  // namespace troupe::api
