// An optimiser's step outside a graph.

#include <algorithm>
#include <ranges>

#include "api/internal/context.h"
#include "api/internal/op.h"
#include "api/internal/optimizer_state.h"
#include "api/internal/program.h"
#include "api/internal/state.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/step.h"
#include "job/optimizers/settings.h"
#include "job/passes/check_settings.h"
#include "job/passes/optimizer.h"
#include "job/passes/results.h"

namespace troupe::api {
namespace {

using Parameter = OptimizerState::Parameter;

// Where an eager step's summary and settings are.
Location AllRanksBeside(const Location& location) {
  if (!location.is_global()) return location;
  return Location(Placement::all(location.is_cuda() ? "cuda" : "cpu"));
}

absl::StatusOr<Tensor> SettingsOfStep(const proto::Job& job, int64_t step,
                                      const Location& location) {
  std::vector<ops::UpdateSettings> rows(job.variable_size());
  OptimizerSettings(job).Write(step, rows);
  const TensorType type = {DType::kF32, {job.variable_size(), ops::kFloatsInUpdateSettings}};
  return FromHost(NewSpec(type, location, {Sbp::Broadcast()}), rows.data());
}

// Equal for jobs that differ only in what the setters change.
std::string KeyOf(proto::Job job) {
  SetRate(*job.mutable_train(), 0);
  for (proto::VariableGroup& group : *job.mutable_train()->mutable_group()) SetRate(group, 0);
  if (job.train().has_average()) job.mutable_train()->mutable_average()->clear_decay();
  for (proto::Variable& variable : *job.mutable_variable()) {
    variable.clear_weight_decay();
    variable.clear_lr_scale();
  }
  return job.SerializeAsString();
}

// The end of a compiled step. Its variables are the parameters, their gradients, the step's
// settings, and the parameters' moments.
absl::StatusOr<troupe::Graph> UpdateGraph(const proto::Job& job,
                                          const std::vector<Parameter*>& parameters) {
  troupe::Graph graph;
  graph.all_ranks = AllRanksBeside(SpecOf(parameters[0]->tensor).location).mesh();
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
  TROUPE_RETURN_IF_ERROR(AddUpdates(graph, job, AddSummary(graph)));
  // An eager op reports its own faults, and nobody else reads the summary.
  std::erase_if(graph.nodes, [](const Node& node) { return node.Is(ops::kReport); });
  for (Node& node : graph.nodes | std::views::drop(summary_start)) {
    if (node.Is(ops::kReadFault, ops::kReadStop)) node.op = ops::kConstant({});
    if (!node.Is(ops::kReadSettings, ops::kOptimizerState)) continue;
    node.op = ops::kVariable({graph.type(node.outputs[0])});
    graph.variables.push_back({.names = {""}, .value = node.outputs[0]});
  }
  return graph;
}

}  // namespace

size_t MomentsOfRule(std::span<const VariableGroup> groups, const Parameter& parameter) {
  return groups[FindGroup(groups, parameter.settings.group())].rule->state_names().size();
}

std::vector<SpecPointer> MomentSpecs(const proto::Train& train,
                                     std::span<const VariableGroup> groups,
                                     const Parameter& parameter) {
  const SpecPointer spec = WithoutPartial(SpecOf(parameter.tensor));
  std::vector<SpecPointer> specs(MomentsOfRule(groups, parameter), spec);
  if (!train.has_average()) return specs;
  specs.push_back(spec);
  specs.push_back(NewSpec({}, spec->location, Sbps(spec->layout.sbp.size())));
  return specs;
}

absl::Status EagerStep(OptimizerState& state) {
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
  TROUPE_RETURN_IF_ERROR(CheckSettings(job));
  key += KeyOf(job);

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
  TROUPE_ASSIGN_OR_RETURN(const Tensor settings,
                          SettingsOfStep(job, state.steps, AllRanksBeside(location)));
  TROUPE_ASSIGN_OR_RETURN(variables.emplace_back(), DataOf(settings));
  const std::vector<VariableGroup> groups = GroupsOf(state.train);
  for (Parameter* parameter : parameters) {
    const std::vector<SpecPointer> specs = MomentSpecs(state.train, groups, *parameter);
    for (size_t index = 0; index < specs.size(); ++index) {
      TROUPE_ASSIGN_OR_RETURN(const Tensor moment, parameter->Moment(index, specs[index]));
      TROUPE_ASSIGN_OR_RETURN(variables.emplace_back(), DataOf(moment));
    }
  }
  TROUPE_RETURN_IF_ERROR(program->Run(*engine, variables, {state.steps}).status());
  ++state.steps;
  context.GeneratorFor(location).NextStep();
  return absl::OkStatus();
}

}  // namespace troupe::api
