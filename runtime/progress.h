#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <optional>
#include <ostream>
#include <string>

#include "base/status.h"
#include "runtime/evaluator.h"

namespace troupe {

// Tells the user how training goes: a line every few seconds, and a JSON line for every step.
class Progress {
 public:
  // With no stream it prints nothing.
  Progress(std::ostream* out, int64_t steps) : out_(out), steps_(steps) {}

  // Empties the file.
  absl::Status OpenMetrics(const std::string& path);

  // `step` counts from 1.
  void StepEnded(int64_t step, double loss, std::optional<double> gradient_norm);
  void Evaluated(int64_t step, const EvaluationResult& result);

  // A full disk does not stop training; it is reported here.
  absl::Status Finish();

 private:
  using Clock = std::chrono::steady_clock;

  void WriteMetrics(const std::string& fields);

  std::ostream* out_;
  const int64_t steps_;
  std::string metrics_path_;
  std::ofstream metrics_;
  Clock::time_point last_step_ = Clock::now();

  // Since the last printed line.
  Clock::time_point line_start_ = last_step_;
  int64_t line_steps_ = 0;
  double line_loss_ = 0;
};

}  // namespace troupe
