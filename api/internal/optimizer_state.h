#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "api/internal/tensor_spec.h"
#include "api/state_dict.h"
#include "api/tensor.h"
#include "job/job.pb.h"
#include "job/optimizers/groups.h"

namespace troupe::api {

struct OptimizerState {
  struct Parameter {
    Tensor tensor;
    proto::Variable settings;  // Its group, and its own weight decay and scale of the rate.
    Tensors moments;           // In the order of the compiler's update.

    // Starts at zero, and moves if another update stored it in another spec.
    absl::StatusOr<Tensor> Moment(size_t index, const SpecPointer& spec);
  };

  // Null if the optimiser does not have it.
  Parameter* Find(const Tensor& tensor);

  // Brings the optimiser's settings in a recorded job up to date. `variables` are the job's.
  void Refresh(proto::Job& job, const StateDict& variables);

  absl::Status status;
  proto::Train train;
  std::vector<Parameter> parameters;
  std::unordered_map<const TensorState*, size_t> places;
  int64_t steps = 0;
  int64_t revision = 0;  // Counts changes of the numbers in OptimizerSettings.
};

// Takes a Train or a VariableGroup.
template <typename Message>
void SetRate(Message& message, double lr) {
  if (message.has_sgd()) message.mutable_sgd()->set_lr(lr);
  if (message.has_adamw()) message.mutable_adamw()->set_lr(lr);
  if (message.has_adam()) message.mutable_adam()->set_lr(lr);
  if (message.has_muon()) message.mutable_muon()->set_lr(lr);
}

size_t MomentsOfRule(std::span<const VariableGroup> groups,
                     const OptimizerState::Parameter& parameter);
// Of each of a parameter's moments, as an eager step stores them. The average and its count of
// steps follow those of the rule.
std::vector<SpecPointer> MomentSpecs(const proto::Train& train,
                                     std::span<const VariableGroup> groups,
                                     const OptimizerState::Parameter& parameter);

absl::Status EagerStep(OptimizerState& state);

}  // namespace troupe::api
