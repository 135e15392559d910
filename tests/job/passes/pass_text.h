// Writes small jobs, and shows what one pass does to the text of their graphs.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "job/compile.h"
#include "job/format/job_file.h"
#include "job/passes/print.h"

namespace troupe {

// Each gives a line of a job. `more` holds further fields, and `inputs` are as in "x w".
inline std::string Input(std::string_view name, std::string_view shape,
                         std::string_view more = "") {
  return absl::StrCat("input { name: '", name, "' shape: [", shape, "] ", more, " }\n");
}
inline std::string Weight(std::string_view name, std::string_view shape,
                          std::string_view more = "") {
  return absl::StrCat("variable { name: '", name, "' shape: [", shape, "] ", more, " }\n");
}
inline std::string Let(std::string_view name, std::string_view kind, std::string_view inputs,
                       std::string_view more = "") {
  return absl::StrCat("op { output: '", name, "' input: ['",
                      absl::StrJoin(absl::StrSplit(inputs, ' '), "', '"), "'] ", kind, " ", more,
                      " }\n");
}
inline std::string Output(std::string_view name) { return absl::StrCat("output: '", name, "'\n"); }
inline std::string Train(std::string_view more = "") {
  return absl::StrCat("train { loss: 'loss' steps: 1 sgd { lr: 1 } ", more, " }\n");
}

// The loss is the sum of h = x w. `product` holds further fields of that op.
inline std::string Linear(std::string_view input = "", std::string_view product = "") {
  return Input("x", "4, 6", input) + Weight("w", "6, 8") + Let("h", "matmul {}", "x w", product) +
         Let("loss", "sum {}", "h");
}

struct Change {
  std::string before;
  std::string after;

  friend std::ostream& operator<<(std::ostream& out, const Change& change) {
    return out << "\nbefore:\n" << change.before << "after:\n" << change.after;
  }
};

// The graph around the first run of `pass` when `compile` is given an observer.
template <typename Compile>
Change Observe(std::string_view pass, const std::string& job, Compile compile) {
  Change change;
  const auto observer = [&](std::string_view name, const Graph& graph) {
    if (change.after.empty()) (name == pass ? change.after : change.before) = ToString(graph);
  };
  const absl::StatusOr<JobFile> file = ParseJob(job, "job");
  EXPECT_EQ(file.ok() ? compile(*file, observer).status() : file.status(), absl::OkStatus());
  EXPECT_NE(change.after, "") << pass << " did not run";
  return change;
}

inline Change ChangeBy(std::string_view pass, const std::string& job, int ranks = 1,
                       DeviceKind device = DeviceKind::kCpu) {
  return Observe(pass, job, [&](const JobFile& file, const PassObserver& observer) {
    return CompileStep(file, ranks, {.device = device}, observer);
  });
}

// `pattern` is a regular expression, which must match within one line.
inline bool HasLine(const std::string& text, const std::string& pattern) {
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    if (testing::Value(std::string(line), testing::ContainsRegex(pattern))) return true;
  }
  return false;
}
MATCHER_P(Adds, pattern, "") {
  return !HasLine(arg.before, pattern) && HasLine(arg.after, pattern);
}
MATCHER_P(Removes, pattern, "") {
  return HasLine(arg.before, pattern) && !HasLine(arg.after, pattern);
}
MATCHER_P(Keeps, pattern, "") {
  return HasLine(arg.before, pattern) && HasLine(arg.after, pattern);
}
MATCHER(LeavesAlone, "") { return arg.before == arg.after; }

}  // namespace troupe
