#include "runtime/observe/progress.h"

#include <cerrno>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace troupe {
namespace {

using Milliseconds = ProgressLines::Milliseconds;

// JSON has no NaN or infinity.
std::string Field(std::string_view name, double value) {
  return absl::StrCat(", \"", name,
                      "\": ", std::isfinite(value) ? absl::StrFormat("%.9g", value) : "null");
}

std::string ReportedField(std::span<const Scalar> reported) {
  if (reported.empty()) return "";
  nlohmann::json values;
  for (const Scalar& scalar : reported) values[scalar.tag] = scalar.value;
  return ", \"metrics\": " + values.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// The length of the whole lines of steps up to `last`. The later ones are about to be run again.
uintmax_t BytesUpToStep(const std::string& path, int64_t last, bool without_its_evaluation) {
  std::ifstream file(path);
  uintmax_t bytes = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); bytes += line.size() + 1) {
    std::string_view rest = line;
    int64_t step = 0;
    if (!absl::ConsumePrefix(&rest, "{\"step\": ") ||
        !absl::SimpleAtoi(rest.substr(0, rest.find(',')), &step) || step > last) {
      break;
    }
    const bool is_evaluation = rest.substr(rest.find(',') + 1).starts_with(" \"evaluation_loss\"");
    if (step == last && without_its_evaluation && is_evaluation) break;
  }
  return bytes;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Progress>> Progress::Open(const Setup& setup) {
  std::unique_ptr<Progress> progress(new Progress());
  const auto& inputs = setup.job->input();
  if (!inputs.empty() && !inputs[0].shape().empty()) progress->batch_ = inputs[0].shape(0);
  if (setup.out != nullptr) {
    progress->lines_.emplace(*setup.out, setup.first_step, setup.steps, progress->batch_);
  }
  if (setup.options == nullptr) return progress;
  if (!setup.options->tensorboard().empty()) {
    TROUPE_ASSIGN_OR_RETURN(progress->events_,
                            EventFile::Create(setup.options->tensorboard(), setup.first_step + 1));
  }
  if (!setup.options->metrics().empty()) {
    TROUPE_RETURN_IF_ERROR(progress->OpenMetrics(setup));
  }
  return progress;
}

absl::Status Progress::OpenMetrics(const Setup& setup) {
  const std::string& path = metrics_path_ = setup.options->metrics();
  std::error_code error;
  const bool continues = setup.first_step > 0 && std::filesystem::is_regular_file(path, error);
  if (continues) {
    std::filesystem::resize_file(path, BytesUpToStep(path, setup.first_step, setup.evaluates_first),
                                 error);
  }
  metrics_.open(path, continues ? std::ios::app : std::ios::trunc);
  if (metrics_) return absl::OkStatus();
  return Refusal("cannot write ", path, ": ", std::generic_category().message(errno));
}

void Progress::WriteMetrics(const std::string& fields) {
  metrics_ << '{' << fields << "}\n" << std::flush;
  if (!metrics_ && metrics_error_ == 0) metrics_error_ = errno;
}

void Progress::StepEnded(int64_t step, double loss, std::optional<double> gradient_norm,
                         std::span<const Scalar> reported) {
  const Clock::time_point now = Clock::now();
  const Milliseconds took = now - std::exchange(last_step_, now);
  const Milliseconds trained = now - std::exchange(training_since_, now);
  if (metrics_.is_open()) {
    WriteMetrics(absl::StrCat(
        "\"step\": ", step, Field("loss", loss), Field("step_ms", took.count()),
        gradient_norm ? Field("grad_norm", *gradient_norm) : "", ReportedField(reported)));
  }
  if (events_) {
    std::vector<Scalar> scalars = {{"train/loss", loss}, {"speed/step_ms", trained.count()}};
    if (gradient_norm) scalars.push_back({"train/grad_norm", *gradient_norm});
    scalars.insert(scalars.end(), reported.begin(), reported.end());
    if (batch_ > 0) {
      scalars.push_back(
          {"speed/samples_per_second", static_cast<double>(batch_) / trained.count() * 1000});
    }
    events_->Add(step, scalars);
  }
  if (lines_) lines_->StepEnded(step, loss, trained);
}

void Progress::Evaluated(int64_t step, const EvaluationResult& result) {
  training_since_ = Clock::now();
  if (metrics_.is_open()) {
    WriteMetrics(absl::StrCat("\"step\": ", step, Field("evaluation_loss", result.loss),
                              result.accuracy ? Field("evaluation_accuracy", *result.accuracy) : "",
                              ", \"evaluation_samples\": ", result.samples));
  }
  if (events_) {
    std::vector<Scalar> scalars = {{"evaluation/loss", result.loss}};
    if (result.accuracy) scalars.push_back({"evaluation/accuracy", *result.accuracy});
    events_->Add(step, scalars);
  }
  if (!lines_) return;
  lines_->Print(absl::StrFormat(
      "held out after step %d: loss %.4f%s on %d samples", step, result.loss,
      result.accuracy ? absl::StrFormat(", accuracy %.2f%%", 100 * *result.accuracy) : "",
      result.samples));
}

absl::Status Progress::Finish() {
  absl::Status status = events_ ? events_->Close() : absl::OkStatus();
  if (!metrics_.is_open()) return status;
  metrics_.close();
  if (metrics_) return status;
  return absl::DataLossError(
      absl::StrCat("could not write all of ", metrics_path_, ": ",
                   std::generic_category().message(metrics_error_ != 0 ? metrics_error_ : errno)));
}

}  // namespace troupe
