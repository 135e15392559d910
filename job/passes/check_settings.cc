#include "job/passes/check_settings.h"

#include <cmath>
#include <string_view>

#include "job/ops/checks.h"

namespace troupe {
namespace {

constexpr int64_t kMostMicroBatches = 1 << 16;

absl::Status RequireNonNegative(std::string_view name, double value) {
  if (value >= 0 && std::isfinite(value)) return absl::OkStatus();
  return Refusal(name, " must be 0 or more, not ", value);
}

absl::Status CheckOptimizer(const proto::Train& train) {
  if (train.has_sgd()) {
    TROUPE_RETURN_IF_ERROR(RequireNonNegative("lr", train.sgd().lr()));
    TROUPE_RETURN_IF_ERROR(RequireNonNegative("momentum", train.sgd().momentum()));
    return RequireNonNegative("weight_decay", train.sgd().weight_decay());
  }
  if (!train.has_adamw()) return Refusal("needs an optimiser, as in adamw { lr: 1e-3 }");
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("lr", train.adamw().lr()));
  TROUPE_RETURN_IF_ERROR(RequireRate("beta1", train.adamw().beta1()));
  TROUPE_RETURN_IF_ERROR(RequireRate("beta2", train.adamw().beta2()));
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("eps", train.adamw().eps()));
  return RequireNonNegative("weight_decay", train.adamw().weight_decay());
}

absl::Status CheckSchedule(const proto::Train& train) {
  const proto::Schedule& schedule = train.schedule();
  TROUPE_RETURN_IF_ERROR(
      RequireNonNegative("warmup_steps", static_cast<double>(schedule.warmup_steps())));
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("final_lr", schedule.final_lr()));
  if (schedule.decay() == proto::Schedule::NONE) {
    if (schedule.final_lr() == 0 && schedule.decay_steps() == 0) return absl::OkStatus();
    return Refusal("final_lr and decay_steps need decay: COSINE or LINEAR");
  }
  const int64_t end = schedule.decay_steps() != 0 ? schedule.decay_steps() : train.steps();
  if (end > schedule.warmup_steps()) return absl::OkStatus();
  return Refusal("the decay ends at step ", end, ", which must be after the ",
                 schedule.warmup_steps(), " warmup_steps");
}

absl::Status CheckTrain(const proto::Train& train) {
  if (train.loss().empty()) return Refusal("needs a loss");
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("steps", static_cast<double>(train.steps())));
  TROUPE_RETURN_IF_ERROR(RequireNonNegative("clip_norm", train.clip_norm()));
  if (train.micro_batches() < 0 || train.micro_batches() > kMostMicroBatches) {
    return Refusal("micro_batches must be from 1 to ", kMostMicroBatches, ", not ",
                   train.micro_batches());
  }
  if (train.zero() < 0 || train.zero() > 3) {
    return Refusal("zero must be 0, 1, 2 or 3, not ", train.zero());
  }
  TROUPE_RETURN_IF_ERROR(CheckOptimizer(train));
  return Annotate(CheckSchedule(train), "schedule");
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
  if (job.has_train()) TROUPE_RETURN_IF_ERROR(Annotate(CheckTrain(job.train()), "train"));
  return job.has_evaluation() ? Annotate(CheckEvaluation(job), "evaluation") : absl::OkStatus();
}

absl::Status CheckVariable(const proto::Variable& variable) {
  if (!variable.tied_to().empty()) {
    if (!variable.shape().empty() || variable.has_init() || variable.has_weight_decay() ||
        variable.has_lr_scale()) {
      return Refusal("is tied to '", variable.tied_to(),
                     "', so it takes no shape, init, weight_decay or lr_scale of its own");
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
