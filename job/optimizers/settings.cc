#include "job/optimizers/settings.h"

#include <cmath>
#include <numbers>

#include "job/optimizers/groups.h"

namespace troupe {
namespace {

constexpr double kDefaultAverageDecay = 0.999;

// `number` counts steps from 1.
double ScheduledRate(double lr, const proto::Schedule& schedule, double number) {
  const auto warmup = static_cast<double>(schedule.warmup_steps());
  const double start = warmup + static_cast<double>(schedule.stable_steps());
  const auto end = static_cast<double>(schedule.decay_steps());
  if (number <= warmup) return lr * number / warmup;
  if (schedule.decay() == proto::Schedule::NONE || number <= start) return lr;
  if (number >= end) return schedule.final_lr();
  const double progress = (number - start) / (end - start);
  double left = 1 - progress;
  if (schedule.decay() == proto::Schedule::COSINE) {
    left = (1 + std::cos(std::numbers::pi * progress)) / 2;
  } else if (schedule.decay() == proto::Schedule::SQRT) {
    left = 1 - std::sqrt(progress);
  }
  return schedule.final_lr() + (lr - schedule.final_lr()) * left;
}

}  // namespace

OptimizerSettings::OptimizerSettings(const proto::Job& job) {
  const proto::Train& train = job.train();
  average_decay_ = train.average().has_decay() ? train.average().decay() : kDefaultAverageDecay;
  const std::vector<VariableGroup> groups = GroupsOf(train);
  for (const VariableGroup& group : groups) {
    groups_.push_back({group.rule->hyperparameters(), group.schedule});
    if (group.schedule.decay_steps() == 0) groups_.back().schedule.set_decay_steps(train.steps());
  }
  for (const proto::Variable& variable : job.variable()) {
    const size_t group = FindGroup(groups, variable.group());
    Member& member = variables_.emplace_back(Member{group, groups_[group].numbers.weight_decay});
    if (variable.has_weight_decay()) member.weight_decay = variable.weight_decay();
    if (variable.has_lr_scale()) member.lr_scale = variable.lr_scale();
  }
}

// Stored runs depend on just where each number is rounded to float32.
void OptimizerSettings::Write(int64_t step, std::span<ops::UpdateSettings> rows) const {
  const auto number = static_cast<double>(step + 1);
  std::vector<ops::UpdateSettings> by_group;
  by_group.reserve(groups_.size());
  for (const auto& [numbers, schedule] : groups_) {
    by_group.push_back(
        {.beta1 = static_cast<float>(numbers.beta1),
         .one_minus_beta1 = static_cast<float>(1 - numbers.beta1),
         .beta2 = static_cast<float>(numbers.beta2),
         .one_minus_beta2 = static_cast<float>(1 - numbers.beta2),
         .eps = static_cast<float>(numbers.eps),
         .deviation_scale = 1 / std::sqrt(static_cast<float>(1 - std::pow(numbers.beta2, number))),
         .average_rate = static_cast<float>(1 - average_decay_),
         .scheduled_rate = static_cast<float>(ScheduledRate(numbers.lr, schedule, number)),
         .first_correction = static_cast<float>(1 - std::pow(numbers.beta1, number))});
  }
  for (size_t index = 0; index < variables_.size(); ++index) {
    const Member& member = variables_[index];
    ops::UpdateSettings& row = rows[index] = by_group[member.group];
    const double rate = row.scheduled_rate * member.lr_scale;
    row.rate = static_cast<float>(rate);
    row.weight_decay = static_cast<float>(member.weight_decay);
    row.shrink = static_cast<float>(1 - rate * member.weight_decay);
    // SGD's momentum may be 1, and SGD does not use this.
    if (row.first_correction != 0) row.step_size = static_cast<float>(rate / row.first_correction);
    row.lr_scale = static_cast<float>(member.lr_scale);
  }
}

}  // namespace troupe
