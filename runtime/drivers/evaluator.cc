#include "runtime/drivers/evaluator.h"

namespace troupe {

std::vector<Evaluator::Part> Evaluator::PartsOf(int64_t rows, int64_t batch) {
  std::vector<Part> parts;
  if (rows >= batch) parts.push_back({0, batch, rows / batch});
  if (rows % batch != 0) parts.push_back({rows - rows % batch, rows % batch, 1});
  return parts;
}

absl::StatusOr<EvaluationResult> Evaluator::Run() {
  EvaluationResult result;
  double weights = 0;
  double labels = 0;
  double correct = 0;
  for (size_t index = 0; index < parts_.size(); ++index) {
    const Part& part = parts_[index];
    const auto feed = [&dataset = dataset_, part](int input, int64_t step, Region& region,
                                                  void* out) {
      region.start[0] += part.first_row + step % part.batches * part.batch;
      return dataset.ReadHeldOut(input, region, out);
    };
    const auto add_up = [&](const StepResult& step) {
      const double weight = step.metrics.Find("weight").value_or(part.batch);
      result.samples += part.batch;
      result.loss += weight * *step.metrics.Find("loss");
      weights += weight;
      labels += step.metrics.Find("labels").value_or(0);
      correct += step.metrics.Find("correct").value_or(0);
    };
    // The steps' numbers go on from the last evaluation's, so that random ops draw anew.
    TROUPE_RETURN_IF_ERROR(
        session_.Run(plans_[index], {.step = runs_ * part.batches}, part.batches, feed, add_up));
  }
  ++runs_;
  if (weights > 0) result.loss /= weights;
  if (labels > 0) result.accuracy = correct / labels;
  return result;
}

}  // namespace troupe
