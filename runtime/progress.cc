#include "runtime/progress.h"

#include <cerrno>
#include <cmath>
#include <system_error>
#include <utility>

#include "absl/strings/str_format.h"

namespace troupe {
namespace {

using Milliseconds = std::chrono::duration<double, std::milli>;
constexpr Milliseconds kBetweenLines(2000);

// JSON has no NaN or infinity.
std::string Field(std::string_view name, double value) {
  return absl::StrCat(", \"", name,
                      "\": ", std::isfinite(value) ? absl::StrFormat("%.9g", value) : "null");
}

}  // namespace

absl::Status Progress::OpenMetrics(const std::string& path) {
  metrics_path_ = path;
  metrics_.open(path);
  if (metrics_) return absl::OkStatus();
  return Refusal("cannot write ", path, ": ", std::generic_category().message(errno));
}

void Progress::WriteMetrics(const std::string& fields) {
  metrics_ << '{' << fields << "}\n" << std::flush;
}

void Progress::StepEnded(int64_t step, double loss, std::optional<double> gradient_norm) {
  const Clock::time_point now = Clock::now();
  const Milliseconds took = now - std::exchange(last_step_, now);
  if (metrics_.is_open()) {
    WriteMetrics(absl::StrCat("\"step\": ", step, Field("loss", loss),
                              Field("step_ms", took.count()),
                              gradient_norm ? Field("grad_norm", *gradient_norm) : ""));
  }
  ++line_steps_;
  line_loss_ += loss;
  if (out_ == nullptr || (step != 1 && step != steps_ && now - line_start_ < kBetweenLines)) return;
  const auto count = static_cast<double>(std::exchange(line_steps_, 0));
  const double each = Milliseconds(now - std::exchange(line_start_, now)).count() / count;
  const auto left = static_cast<int64_t>(each * static_cast<double>(steps_ - step) / 1000);
  *out_ << absl::StrFormat("step %*d/%d  loss %.4f  %.3g ms a step", absl::StrCat(steps_).size(),
                           step, steps_, std::exchange(line_loss_, 0) / count, each)
        << (step == 1 || step == steps_ ? ""
                                        : absl::StrFormat("  %d:%02d left", left / 60, left % 60))
        << '\n'
        << std::flush;
}

void Progress::Evaluated(int64_t step, const EvaluationResult& result) {
  line_start_ += Clock::now() - last_step_;  // The printed rate is that of training alone.
  if (metrics_.is_open()) {
    WriteMetrics(absl::StrCat("\"step\": ", step, Field("evaluation_loss", result.loss),
                              result.accuracy ? Field("evaluation_accuracy", *result.accuracy) : "",
                              ", \"evaluation_samples\": ", result.samples));
  }
  if (out_ == nullptr) return;
  *out_ << absl::StrFormat("held out after step %d: loss %.4f", step, result.loss)
        << (result.accuracy ? absl::StrFormat(", accuracy %.2f%%", 100 * *result.accuracy) : "")
        << " on " << result.samples << " samples\n"
        << std::flush;
}

absl::Status Progress::Finish() {
  if (!metrics_.is_open()) return absl::OkStatus();
  metrics_.close();
  if (metrics_) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("could not write all of ", metrics_path_));
}

}  // namespace troupe
