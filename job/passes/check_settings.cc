#include "job/passes/check_settings.h"

#include <string_view>
#include <vector>

#include "job/ops/checks.h"
#include "job/optimizers/groups.h"
#include "job/optimizers/require.h"
#include "job/report/hardware.h"

namespace troupe {
namespace {

constexpr int64_t kMostMicroBatches = 1 << 16;

absl::Status CheckSchedule(const proto::Schedule& schedule, int64_t steps) {
  TROUPE_RETURN_IF_ERROR(
      RequireNonNegative("warmup_steps", static_cast<double>(schedule.warmup_steps())));
  TROUPE_RETURN_IF_ERROR(
      RequireNonNegative("stable_steps", static_cast<double>(schedule.stable_steps())));
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("final_lr", schedule.final_lr()));
  if (schedule.decay() == proto::Schedule::NONE) {
    if (schedule.stable_steps() != 0) return Refusal("stable_steps needs a decay to follow them");
    if (schedule.final_lr() == 0 && schedule.decay_steps() == 0) return absl::OkStatus();
    return Refusal("final_lr and decay_steps need decay: COSINE or LINEAR, or else SQRT");
  }
  const int64_t end = schedule.decay_steps() != 0 ? schedule.decay_steps() : steps;
  if (end > schedule.warmup_steps() && end - schedule.warmup_steps() > schedule.stable_steps()) {
    return absl::OkStatus();
  }
  const int64_t stable = schedule.stable_steps();
  return Refusal("the decay ends at step ", end, ", which must be after the ",
                 schedule.warmup_steps(), " warmup_steps",
                 stable != 0 ? absl::StrCat(" and the ", stable, " stable_steps") : "");
}

absl::Status CheckGroup(const VariableGroup& group, int64_t steps) {
  if (group.rule == nullptr) return Refusal("needs an optimiser, as in adamw { lr: 1e-3 }");
  TROUPE_RETURN_IF_ERROR(group.rule->CheckSettings());
  return Annotate(CheckSchedule(group.schedule, steps), "schedule");
}

absl::Status CheckGroups(const proto::Job& job) {
  const std::vector<VariableGroup> groups = GroupsOf(job.train());
  TROUPE_RETURN_IF_ERROR(CheckGroup(groups[0], job.train().steps()));
  for (size_t index = 1; index < groups.size(); ++index) {
    const std::string& name = groups[index].name;
    if (name.empty()) return Refusal("a group needs a name");
    if (FindGroup(groups, name) != index) return Refusal("two groups are named '", name, "'");
    TROUPE_RETURN_IF_ERROR(Annotate(CheckGroup(groups[index], job.train().steps()),
                                    absl::StrCat("group '", name, "'")));
  }
  for (const proto::Variable& variable : job.variable()) {
    if (FindGroup(groups, variable.group()) < groups.size()) continue;
    return Refusal("has no group '", variable.group(), "', which variable '", variable.name(),
                   "' names");
  }
  return absl::OkStatus();
}

absl::Status CheckTrain(const proto::Job& job) {
  const proto::Train& train = job.train();
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("steps", static_cast<double>(train.steps())));
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("clip_norm", train.clip_norm()));
  if (train.micro_batches() < 0 || train.micro_batches() > kMostMicroBatches) {
    return Refusal("micro_batches must be from 1 to ", kMostMicroBatches, ", not ",
                   train.micro_batches());
  }
  if (train.zero() < 0 || train.zero() > 3) {
    return Refusal("zero must be 0, 1, 2 or 3, not ", train.zero());
  }
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("the pipeline's memory_limit",
                                            static_cast<double>(train.pipeline().memory_limit())));
  if (train.bf16_on_the_wire() && train.precision() != proto::Train::BF16)
    return Refusal("bf16_on_the_wire needs `precision: BF16`");
  TROUPE_RETURN_IF_ERROR(CheckGroups(job));
  return Annotate(RequireRate("decay", train.average().decay()), "average");
}

absl::Status CheckEvaluation(const proto::Job& job) {
  if (!job.has_train()) return Refusal("needs `train`, which names the loss");
  if (job.input().empty()) return Refusal("needs an input to hold data out of");
  TROUPE_RETURN_IF_ERROR(
      RequireNonNegative("every", static_cast<double>(job.evaluation().every())));
  return RequireRate("held_out_fraction", job.evaluation().held_out_fraction());
}

}  // namespace

absl::Status CheckSettings(const proto::Job& job) {
  if (job.has_hardware())
    TROUPE_RETURN_IF_ERROR(Annotate(CheckHardware(job.hardware()), "hardware"));
  if (job.has_train()) TROUPE_RETURN_IF_ERROR(Annotate(CheckTrain(job), "train"));
  return job.has_evaluation() ? Annotate(CheckEvaluation(job), "evaluation") : absl::OkStatus();
}

absl::Status CheckVariable(const proto::Variable& variable) {
  if (!variable.tied_to().empty()) {
    if (!variable.shape().empty() || variable.has_init() || variable.has_weight_decay() ||
        variable.has_lr_scale()) {
      return Refusal("is tied to '", variable.tied_to(),
                     "', so it takes no shape, init, weight_decay or lr_scale of its own");
    }
    if (!variable.group().empty()) {
      return Refusal("is tied to '", variable.tied_to(), "', so it is in that variable's group");
    }
    return absl::OkStatus();
  }
  if (!IsFloat(static_cast<DType>(variable.dtype())) && variable.init().has_normal()) {
    return Refusal("a normal init needs dtype F32 or BF16");
  }
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("std", variable.init().normal().std()));
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("weight_decay", variable.weight_decay()));
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("lr_scale", variable.lr_scale()));
  return CheckConstant(static_cast<DType>(variable.dtype()), variable.init().constant());
}

}  // namespace troupe
