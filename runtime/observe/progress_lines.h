#pragma once

#include <chrono>
#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>

namespace troupe {

// Shows how training goes: as a bar on a terminal, and otherwise as a line every few seconds.
class ProgressLines {
 public:
  using Milliseconds = std::chrono::duration<double, std::milli>;

  // `batch` is the samples in a step, or 0 for a job with no input.
  ProgressLines(std::ostream& out, int64_t first_step, int64_t steps, int64_t batch);

  void StepEnded(int64_t step, double loss, Milliseconds took);
  // Above the bar, if there is one.
  void Print(std::string_view line);

 private:
  std::string Figures(int64_t step, bool brief) const;
  void DrawBar(int64_t step);

  std::ostream& out_;
  const int64_t first_step_;
  const int64_t steps_;
  const int64_t batch_;
  const bool draws_bar_;

  // Sums over recent steps, each with its weight.
  double weight_ = 0;
  double loss_ = 0;
  Milliseconds time_{0};
  Milliseconds since_shown_{0};
};

}  // namespace troupe
