#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "job/job.pb.h"
#include "job/kinds/training.h"
#include "job/optimizers/rule.h"

namespace troupe {

// The numbers of a job's optimisers, which the host gives a plan with each step. They suit the plan
// of any job that differs from theirs only in hyperparameters, schedules, the average's decay, and
// variables' `weight_decay` and `lr_scale`.
class OptimizerSettings {
 public:
  // For a job that trains, and that CheckSettings accepts.
  explicit OptimizerSettings(const proto::Job& job);

  // One for each of the job's variables.
  int64_t rows() const { return std::ssize(variables_); }
  // Steps count from 0.
  void Write(int64_t step, std::span<ops::UpdateSettings> rows) const;

 private:
  struct Group {
    Hyperparameters numbers;
    proto::Schedule schedule;  // With its `decay_steps` set.
  };
  struct Member {
    size_t group = 0;
    double weight_decay = 0;
    double lr_scale = 1;
  };

  std::vector<Group> groups_;
  std::vector<Member> variables_;
  double average_decay_ = 0;
};

}  // namespace troupe
