#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "api/internal/tensor_spec.h"
#include "api/tensor.h"
#include "job/job.pb.h"

namespace troupe::api {

struct OptimizerState {
  struct Parameter {
    Tensor tensor;
    proto::Variable settings;  // Its own weight decay and scale of the rate.
    Tensors moments;           // In the order of the compiler's update.

    // Starts at zero, and moves if another update stored it in another spec.
    absl::StatusOr<Tensor> Moment(size_t index, const SpecPointer& spec);
  };

  // Null if the optimiser does not have it.
  Parameter* Find(const Tensor& tensor);

  absl::Status status;
  proto::Train train;
  std::vector<Parameter> parameters;
  std::unordered_map<const TensorState*, size_t> places;
  int64_t steps = 0;
  int64_t revision = 0;  // Counts changes of the settings.
};

}  // namespace troupe::api
