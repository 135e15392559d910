#include "runtime/observe/progress.h"

#include <cerrno>
#include <cmath>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace troupe {
namespace {

using Milliseconds = std::chrono::duration<double, std::milli>;
constexpr Milliseconds kBetweenLines(2000);

// JSON has no NaN or infinity.
std::string Field(std::string_view name, double value) {
  return absl::StrCat(", \"", name,
                      "\": ", std::isfinite(value) ? absl::StrFormat("%.9g", value) : "null");
}

// The length of the whole lines of steps up to `last`. The later ones are about to be run again.
uintmax_t BytesUpToStep(const std::string& path, int64_t last) {
  std::ifstream file(path);
  uintmax_t bytes = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); bytes += line.size() + 1) {
    std::string_view rest = line;
    int64_t step = 0;
    if (!absl::ConsumePrefix(&rest, "{\"step\": ") ||
        !absl::SimpleAtoi(rest.substr(0, rest.find(',')), &step) || step > last) {
      break;
    }
  }
  return bytes;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Progress>> Progress::Open(const Setup& setup) {
  std::unique_ptr<Progress> progress(new Progress(setup));
  if (setup.options == nullptr || setup.options->metrics().empty()) return progress;
  const std::string& path = progress->metrics_path_ = setup.options->metrics();
  std::error_code error;
  const bool continues = setup.first_step > 0 && std::filesystem::is_regular_file(path, error);
  if (continues) std::filesystem::resize_file(path, BytesUpToStep(path, setup.first_step), error);
  progress->metrics_.open(path, continues ? std::ios::app : std::ios::trunc);
  if (progress->metrics_) return progress;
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
