// A report in words and tables, which the terminal and the page both show.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "inspect/report.h"

namespace troupe::inspect {

struct Table {
  std::string title;
  std::string note;
  // A heading that starts with '>' is for a column of numbers.
  std::vector<std::string> headings;
  std::vector<std::vector<std::string>> rows;
  bool is_ranking = true;  // The first rows matter most, so the others may be left out.
};

struct Document {
  std::string title;
  std::string summary;
  std::vector<Finding> verdict;  // A healthy run has one, of no kind.
  std::vector<Table> tables;
};

Document DescribeRun(std::string_view name, const Report& report);

// Keeps the actors with this name; failing that, those with such an op, or else those whose names
// contain it. Refuses if there are none.
absl::Status KeepActors(std::string_view name, Report& report);
// For a report that KeepActors has narrowed.
Document DescribeActors(std::string_view name, const Report& report);

// Shows at most `most_rows` of each ranking.
std::string FormatText(const Document& document, size_t most_rows);

}  // namespace troupe::inspect
