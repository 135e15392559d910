#include "api/optimizer.h"

#include <span>

#include "api/creation.h"
#include "api/internal/context.h"
#include "api/internal/optimizer_state.h"
#include "api/internal/state.h"
#include "api/ops.h"
#include "job/ops/checks.h"
#include "job/optimizers/groups.h"
#include "job/optimizers/require.h"
#include "job/optimizers/state_names.h"
#include "job/passes/check_settings.h"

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
  written.set_stable_steps(schedule.stable_steps);
  if (written.ByteSizeLong() > 0) *train.mutable_schedule() = written;
}

void WriteAdam(const AdamWOptions& options, proto::AdamW& adam) {
  adam.set_lr(options.lr);
  adam.set_beta1(options.beta1);
  adam.set_beta2(options.beta2);
  adam.set_eps(options.eps);
  adam.set_weight_decay(options.weight_decay);
}

// To a Train or a VariableGroup.
template <typename Message>
void CopyOptimizer(const proto::Train& from, Message& to) {
  if (from.has_sgd()) *to.mutable_sgd() = from.sgd();
  if (from.has_adamw()) *to.mutable_adamw() = from.adamw();
  if (from.has_adam()) *to.mutable_adam() = from.adam();
  if (from.has_muon()) *to.mutable_muon() = from.muon();
  *to.mutable_schedule() = from.schedule();
}

// Makes `part` the next group of `whole`.
absl::Status AddGroup(const OptimizerState& part, bool is_first, OptimizerState& whole) {
  TROUPE_RETURN_IF_ERROR(part.status);
  if (part.steps != 0) return Refusal("has made a step already");
  if (!part.train.group().empty()) return Refusal("has groups of its own; list them all at once");
  if (part.train.has_average()) return Refusal("keeps an average; ask the combination for that");
  if (const double clip_norm = part.train.clip_norm(); clip_norm != 0) {
    if (whole.train.clip_norm() != 0 && whole.train.clip_norm() != clip_norm) {
      return Refusal("has clip_norm ", clip_norm, ", but an earlier one has ",
                     whole.train.clip_norm());
    }
    whole.train.set_clip_norm(clip_norm);
  }
  std::string name;
  if (is_first) {
    CopyOptimizer(part.train, whole.train);
  } else {
    name = absl::StrCat(whole.train.group_size() + 1);
    proto::VariableGroup& group = *whole.train.add_group();
    group.set_name(name);
    CopyOptimizer(part.train, group);
  }
  for (const Parameter& parameter : part.parameters) {
    if (!whole.places.emplace(parameter.tensor.state().get(), whole.parameters.size()).second) {
      return Refusal("has a parameter that an earlier one has too");
    }
    whole.parameters.push_back({parameter.tensor, parameter.settings});
    whole.parameters.back().settings.set_group(name);
  }
  return absl::OkStatus();
}

// A moment that ZeRO has split stays so.
absl::StatusOr<Tensors> MomentsAsStored(const proto::Train& train,
                                        std::span<const VariableGroup> groups,
                                        Parameter& parameter) {
  Tensors moments;
  for (SpecPointer spec : MomentSpecs(train, groups, parameter)) {
    const size_t index = moments.size();
    if (index < parameter.moments.size() &&
        SpecOf(parameter.moments[index]).location == spec->location) {
      spec = parameter.moments[index].state()->data.spec;
    }
    TROUPE_ASSIGN_OR_RETURN(moments.emplace_back(), parameter.Moment(index, spec));
  }
  return moments;
}

// The count of steps, then the moments, which are named by their parameter's place in the list.
absl::StatusOr<StateDict> StoredState(OptimizerState& state) {
  TROUPE_RETURN_IF_ERROR(state.status);
  if (state.parameters.empty()) return Refusal("the optimiser has no parameters");
  const TensorOptions beside = state.parameters[0].tensor.options();
  StateDict stored = {{"steps", from_values<int64_t>({state.steps}, {}, beside)}};
  const std::vector<VariableGroup> groups = GroupsOf(state.train);
  for (size_t place = 0; place < state.parameters.size(); ++place) {
    Parameter& parameter = state.parameters[place];
    TROUPE_ASSIGN_OR_RETURN(const Tensors moments, MomentsAsStored(state.train, groups, parameter));
    const size_t of_rule = MomentsOfRule(groups, parameter);
    for (size_t index = 0; index < of_rule; ++index) {
      stored.emplace_back(absl::StrCat(place, ".moment", index + 1), moments[index]);
    }
    if (!state.train.has_average()) continue;
    stored.emplace_back(absl::StrCat(place, ".", kAverage), moments[of_rule]);
    stored.emplace_back(absl::StrCat(place, ".", kAveragedSteps), moments[of_rule + 1]);
  }
  return stored;
}

absl::StatusOr<Tensor> AverageOf(OptimizerState& state, const Tensor& tensor) {
  TROUPE_RETURN_IF_ERROR(state.status);
  if (Context::Current().recorder != nullptr) return Refusal("cannot be used in a build");
  Parameter* parameter = state.Find(tensor);
  if (parameter == nullptr) return Refusal("the tensor is not one of the optimiser's parameters");
  if (!state.train.has_average()) return Refusal("none is kept; call keep_average first");
  TROUPE_ASSIGN_OR_RETURN(const Tensors moments,
                          MomentsAsStored(state.train, GroupsOf(state.train), *parameter));
  const NoGrad untaped;
  return where(less(moments.back(), 1), tensor, moments[moments.size() - 2]);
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

void OptimizerState::Refresh(proto::Job& job, const StateDict& variables) {
  proto::Train& recorded = *job.mutable_train();
  recorded.clear_optimizer();
  recorded.clear_group();
  recorded.MergeFrom(train);
  for (int index = 0; index < job.variable_size(); ++index) {
    const Parameter* parameter = Find(variables[index].second);
    proto::Variable& variable = *job.mutable_variable(index);
    if (parameter != nullptr && variable.tied_to().empty()) variable.MergeFrom(parameter->settings);
  }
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
  sgd.set_nesterov(options.nesterov);
  return optimizer;
}

Optimizer Optimizer::adamw(const Tensors& parameters, const AdamWOptions& options) {
  Optimizer optimizer(parameters);
  WriteCommon(options.clip_norm, options.schedule, optimizer.state_->train);
  WriteAdam(options, *optimizer.state_->train.mutable_adamw());
  return optimizer;
}

Optimizer Optimizer::adam(const Tensors& parameters, const AdamWOptions& options) {
  Optimizer optimizer(parameters);
  WriteCommon(options.clip_norm, options.schedule, optimizer.state_->train);
  WriteAdam(options, *optimizer.state_->train.mutable_adam());
  return optimizer;
}

Optimizer Optimizer::muon(const Tensors& parameters, const MuonOptions& options) {
  Optimizer optimizer(parameters);
  OptimizerState& state = *optimizer.state_;
  WriteCommon(options.clip_norm, options.schedule, state.train);
  proto::Muon& muon = *state.train.mutable_muon();
  muon.set_lr(options.lr);
  muon.set_momentum(options.momentum);
  muon.set_nesterov(options.nesterov);
  muon.set_weight_decay(options.weight_decay);
  muon.set_adjust_lr(static_cast<proto::Muon::AdjustLr>(options.adjust_lr));
  muon.set_ns_steps(options.ns_steps);
  for (const double coefficient : options.ns_coefficients) muon.add_ns_coefficients(coefficient);
  muon.set_eps(options.eps);
  // An eager parameter has no name but its place in the list.
  const std::unique_ptr<Rule> rule = MuonRule(muon);
  for (size_t place = 0; place < parameters.size() && state.status.ok(); ++place) {
    state.status = Annotate(rule->CheckShape(SpecOf(parameters[place]).type.shape),
                            absl::StrCat("parameter ", place));
  }
  return optimizer;
}

Optimizer Optimizer::combine(const std::vector<Optimizer>& groups) {
  Optimizer whole(Tensors{});
  absl::Status& status = whole.state_->status;
  if (groups.empty()) status = Refusal("combine: needs an optimiser");
  for (size_t index = 0; index < groups.size() && status.ok(); ++index) {
    status = Annotate(AddGroup(groups[index].state(), index == 0, *whole.state_),
                      absl::StrCat("combine: optimiser ", index));
  }
  return whole;
}

absl::Status Optimizer::keep_average(double decay) const {
  TROUPE_RETURN_IF_ERROR(Annotate(RequireRate("decay", decay), "keep_average"));
  state_->train.mutable_average()->set_decay(decay);
  ++state_->revision;
  return absl::OkStatus();
}

Tensor Optimizer::average(const Tensor& parameter) const {
  const absl::StatusOr<Tensor> result = AverageOf(*state_, parameter);
  return result.ok() ? *result : Failed(Annotate(result.status(), "average"));
}

absl::Status Optimizer::step() const { return Annotate(EagerStep(*state_), "step"); }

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
  SetRate(state_->train, lr);
  ++state_->revision;
}

absl::Status Optimizer::set_group_lr(size_t group, double lr) const {
  proto::Train& train = state_->train;
  if (group > train.group_size()) {
    return Refusal("set_group_lr: the groups are 0 to ", train.group_size(), ", not ", group);
  }
  TROUPE_RETURN_IF_ERROR(Annotate(RequireNonNegative("lr", lr), "set_group_lr"));
  group == 0 ? SetRate(train, lr) : SetRate(*train.mutable_group(static_cast<int>(group) - 1), lr);
  ++state_->revision;
  return absl::OkStatus();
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
