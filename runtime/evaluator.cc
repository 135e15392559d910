#include "runtime/evaluator.h"

#include <utility>

namespace troupe {

std::vector<Evaluator::Part> Evaluator::PartsOf(int64_t rows, int64_t batch) {
  std::vector<Part> parts;
  if (rows >= batch) parts.push_back({0, batch, rows / batch});
  if (rows % batch != 0) parts.push_back({rows - rows % batch, rows % batch, 1});
  return parts;
}

absl::StatusOr<Evaluator> Evaluator::Create(std::vector<Part> parts,
                                            std::span<const proto::Plan> plans,
                                            const Dataset& dataset, BoundPlan::Setup setup) {
  Evaluator evaluator;
  for (size_t index = 0; index < parts.size(); ++index) {
    setup.plan = &plans[index];
    setup.read = [&dataset, part = parts[index]](int input, int64_t step, Region& region,
                                                 void* out) {
      region.start[0] += part.first_row + step % part.batches * part.batch;
      return dataset.ReadHeldOut(input, region, out);
    };
    TROUPE_ASSIGN_OR_RETURN(evaluator.executors_.emplace_back(), Executor::Create(setup));
  }
  evaluator.parts_ = std::move(parts);
  return evaluator;
}

absl::StatusOr<EvaluationResult> Evaluator::Run() {
  EvaluationResult result;
  double weights = 0;
  double labels = 0;
  double correct = 0;
  for (size_t index = 0; index < parts_.size(); ++index) {
    Executor& executor = *executors_[index];
    const int64_t batch = parts_[index].batch;
    TROUPE_RETURN_IF_ERROR(executor.Run(parts_[index].batches, [&](int64_t /*step*/) {
      const double weight =
          executor.HasMetric("weight") ? executor.Metric("weight") : static_cast<double>(batch);
      result.samples += batch;
      result.loss += weight * executor.Metric("loss");
      weights += weight;
      if (!executor.HasMetric("labels")) return;
      labels += executor.Metric("labels");
      correct += executor.Metric("correct");
    }));
  }
  if (weights > 0) result.loss /= weights;
  if (labels > 0) result.accuracy = correct / labels;
  return result;
}

}  // namespace troupe
