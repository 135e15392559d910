#include "runtime/drivers/evaluator.h"

#include <span>
#include <utility>

#include "job/passes/results.h"
#include "runtime/data/elements.h"

namespace troupe {
namespace {

// The metrics of the last part. It has one step, unless the job spells out its batch size.
class MeanOfBatches {
 public:
  void Add(const Metrics& metrics) {
    const double loss = metrics.Find("loss").value_or(0);
    if (batches_++ == 0) first_loss_ = loss;
    if (const double weight = metrics.Find(kLossWeight).value_or(1); weight > 0) {
      weighted_losses_ += weight * loss;
      weights_ += weight;
    }
    labels_ += metrics.Find("labels").value_or(0);
    correct_ += metrics.Find("correct").value_or(0);
  }

  EvaluationResult Result(int64_t samples) const {
    EvaluationResult result{samples, weights_ > 0 ? weighted_losses_ / weights_ : first_loss_};
    if (labels_ > 0) result.accuracy = correct_ / labels_;
    return result;
  }

 private:
  int64_t batches_ = 0;
  double first_loss_ = 0;
  double weighted_losses_ = 0;
  double weights_ = 0;
  double labels_ = 0;
  double correct_ = 0;
};

}  // namespace

Evaluator::Evaluator(Session& session, const Dataset& dataset, int inputs, Evaluation evaluation,
                     std::vector<PlanId> plans)
    : session_(session),
      dataset_(dataset),
      inputs_(inputs),
      evaluation_(std::move(evaluation)),
      plans_(std::move(plans)) {}

absl::Status Evaluator::Feed(const Evaluation::Part& part, int input, int64_t slice, Region& region,
                             void* out) const {
  if (input < inputs_) {
    region.start[0] += part.first_row + slice * part.rows;
    return dataset_.ReadHeldOut(input, region, out);
  }
  const auto total = std::as_bytes(std::span(totals_[input - inputs_]));
  const DType dtype = evaluation_.sums[input - inputs_].dtype;
  const std::optional<Misfit> misfit = ConvertElements(
      {ElementType::kF64}, total.data(), 1, region.shape[0], dtype, static_cast<std::byte*>(out));
  if (!misfit) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("a sum over all samples is ", misfit->value, ", which ",
                                            NameOf(dtype), " cannot hold"));
}

void Evaluator::AddTerms(const Evaluation::Part& part, const Metrics& metrics) {
  auto term = metrics.values.begin();
  for (const int sum : part.sums) {
    for (double& total : totals_[sum]) total += *term++;
  }
}

absl::StatusOr<EvaluationResult> Evaluator::Run(int64_t steps_done) {
  totals_.clear();
  for (const TensorType& sum : evaluation_.sums) totals_.emplace_back(ElementCount(sum.shape));
  MeanOfBatches mean;
  for (size_t index = 0; index < plans_.size(); ++index) {
    const Evaluation::Part& part = evaluation_.parts[index];
    const auto feed = [this, &part](int input, int64_t slice, Region& region, void* out) {
      return Feed(part, input, slice, region, out);
    };
    const auto after_slice = [&](const StepResult& slice) {
      index + 1 == plans_.size() ? mean.Add(slice.metrics) : AddTerms(part, slice.metrics);
    };
    const StepSettings first = {.slices = {{steps_done, part.first_row, part.rows}}};
    TROUPE_RETURN_IF_ERROR(session_.Run(plans_[index], first, part.slices, feed, after_slice));
  }
  return mean.Result(dataset_.held_out_rows());
}

}  // namespace troupe
