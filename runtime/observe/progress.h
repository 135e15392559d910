#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <memory>
#include <optional>
#include <ostream>
#include <span>
#include <string>

#include "base/status.h"
#include "job/job.pb.h"
#include "runtime/observe/event_file.h"
#include "runtime/observe/progress_lines.h"
#include "runtime/options.pb.h"

namespace troupe {

struct EvaluationResult {
  int64_t samples = 0;
  double loss = 0;
  std::optional<double> accuracy;  // For a job with one cross-entropy.
};

// Tells the user how training goes: on the screen, in the metrics file and in TensorBoard.
class Progress {
 public:
  struct Setup {
    std::ostream* out = nullptr;  // Null: it prints nothing.
    const proto::Job* job = nullptr;
    const proto::RunOptions* options = nullptr;  // Null on all ranks but 0: it writes no file.
    int64_t first_step = 0;                      // Steps that an earlier run did.
    int64_t steps = 0;
    bool evaluates_first = false;  // The run starts by evaluating what the earlier one left.
  };

  // Of an existing metrics file it keeps the lines that this run will not write again.
  static absl::StatusOr<std::unique_ptr<Progress>> Open(const Setup& setup);

  // `step` counts from 1. `reported` are the job's own metrics.
  void StepEnded(int64_t step, double loss, std::optional<double> gradient_norm,
                 std::span<const Scalar> reported);
  void Evaluated(int64_t step, const EvaluationResult& result);

  // A full disk does not stop training; it is reported here.
  absl::Status Finish();

 private:
  using Clock = std::chrono::steady_clock;

  Progress() = default;
  absl::Status OpenMetrics(const Setup& setup);
  void WriteMetrics(const std::string& fields);

  int64_t batch_ = 0;
  std::optional<ProgressLines> lines_;
  std::optional<EventFile> events_;
  std::string metrics_path_;
  std::ofstream metrics_;
  int metrics_error_ = 0;  // The errno of the first write that failed.
  Clock::time_point last_step_ = Clock::now();
  Clock::time_point training_since_ = last_step_;  // The same, or the end of an evaluation.
};

}  // namespace troupe
