#include "runtime/observe/progress_lines.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace troupe {
namespace {

constexpr ProgressLines::Milliseconds kBetweenLines(2000);
constexpr ProgressLines::Milliseconds kBetweenBars(100);
// A bar's figures would flicker if each covered only the steps since the last.
constexpr double kWeightOfOlderBars = 0.9;

bool IsTerminal(const std::ostream& out) {
  const char* kind = std::getenv("TERM");
  // mpirun gives each rank a terminal, wherever its own output goes.
  const bool launched =
      std::getenv("OMPI_COMM_WORLD_RANK") != nullptr || std::getenv("PMIX_RANK") != nullptr;
  return &out == &std::cout && isatty(STDOUT_FILENO) != 0 && !launched && kind != nullptr &&
         std::string_view(kind) != "dumb";
}

int64_t TerminalColumns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

// About three digits, and never an exponent.
std::string Rounded(double value) {
  return value < 100 ? absl::StrFormat("%.3g", value) : absl::StrFormat("%.0f", value);
}

std::string Clock(int64_t seconds) {
  return seconds < 3600
             ? absl::StrFormat("%d:%02d", seconds / 60, seconds % 60)
             : absl::StrFormat("%d:%02d:%02d", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

}  // namespace

ProgressLines::ProgressLines(std::ostream& out, int64_t first_step, int64_t steps, int64_t batch)
    : out_(out),
      first_step_(first_step),
      steps_(steps),
      batch_(batch),
      draws_bar_(IsTerminal(out)) {}

void ProgressLines::StepEnded(int64_t step, double loss, Milliseconds took) {
  weight_ += 1;
  loss_ += loss;
  time_ += took;
  since_shown_ += took;
  const bool is_edge = step == first_step_ + 1 || step == steps_;
  if (!is_edge && since_shown_ < (draws_bar_ ? kBetweenBars : kBetweenLines)) return;
  since_shown_ = {};
  const bool as_bar = draws_bar_ && !is_edge;
  if (as_bar) {
    DrawBar(step);
  } else {
    Print(Figures(step, /*brief=*/false));
  }
  const double kept = as_bar && std::isfinite(loss_) ? kWeightOfOlderBars : 0;
  weight_ *= kept;
  time_ *= kept;
  loss_ = kept > 0 ? loss_ * kept : 0;
}

void ProgressLines::Print(std::string_view line) { out_ << line << '\n' << std::flush; }

std::string ProgressLines::Figures(int64_t step, bool brief) const {
  const double each = time_.count() / weight_;
  std::string text = absl::StrFormat("step %*d/%d  loss %.4f", absl::StrCat(steps_).size(), step,
                                     steps_, loss_ / weight_);
  if (!brief || batch_ == 0) absl::StrAppend(&text, "  ", Rounded(each), " ms a step");
  if (batch_ > 0) {
    absl::StrAppend(&text, "  ", Rounded(static_cast<double>(batch_) / each * 1000), " samples/s");
  }
  // The first step warms up, and says little of the others.
  if (step != first_step_ + 1 && step != steps_) {
    const double seconds = std::min(each * static_cast<double>(steps_ - step) / 1000, 1e12);
    absl::StrAppend(&text, "  ", Clock(std::llround(seconds)), " left");
  }
  return text;
}

void ProgressLines::DrawBar(int64_t step) {
  // The figures' width varies, and the bar's must not.
  const int64_t room_for_figures = 54 + 2 * std::ssize(absl::StrCat(steps_));
  const int64_t columns = TerminalColumns() - 1;
  const int64_t width = std::clamp<int64_t>(columns - room_for_figures, 5, 30);
  const auto done = static_cast<int64_t>(static_cast<double>(step) / static_cast<double>(steps_) *
                                         static_cast<double>(width));
  const std::string line = absl::StrCat("[", std::string(done, '#'), std::string(width - done, '.'),
                                        "] ", Figures(step, /*brief=*/true));
  out_ << line.substr(0, columns) << std::flush;
  // This stays in the buffer, and erases the bar just before whatever is printed next. That
  // includes notices and errors, because writing to std::cerr flushes std::cout.
  out_ << "\r\x1B[K";
}

}  // namespace troupe
