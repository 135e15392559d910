#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <memory>
#include <optional>
#include <ostream>
#include <string>

#include "base/status.h"
#include "runtime/evaluator.h"
#include "runtime/options.pb.h"

namespace troupe {

// Tells the user how training goes: a line every few seconds, and a JSON line for every step.
class Progress {
 public:
  struct Setup {
    std::ostream* out = nullptr;  // Null: it prints nothing.
    const proto::Job* job = nullptr;
    const proto::RunOptions* options = nullptr;  // Null on all ranks but 0: it writes no file.
    int64_t first_step = 0;                      // Steps that an earlier run did.
    int64_t steps = 0;
  };

  // Of an existing metrics file it keeps the lines up to the first step.
  static absl::StatusOr<std::unique_ptr<Progress>> Open(const Setup& setup);

  // `step` counts from 1.
  void StepEnded(int64_t step, double loss, std::optional<double> gradient_norm);
  void Evaluated(int64_t step, const EvaluationResult& result);

  // A full disk does not stop training; it is reported here.
  absl::Status Finish();

 private:
  using Clock = std::chrono::steady_clock;

  explicit Progress(const Setup& setup) : out_(setup.out), steps_(setup.steps) {}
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
