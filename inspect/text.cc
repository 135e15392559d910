// Lays a document out for a terminal.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/utf8.h"
#include "inspect/document.h"

namespace troupe::inspect {
namespace {

constexpr size_t kLineWidth = 100;

size_t WidthOf(std::string_view text) {
  return std::ranges::count_if(Printable(text), [](char byte) { return (byte & 0xC0) != 0x80; });
}

void AppendWrapped(std::string& text, std::string_view indent, std::string_view words) {
  if (words.empty()) return;
  std::string line(indent);
  for (const std::string_view word : absl::StrSplit(words, ' ')) {
    if (line.size() > indent.size() && line.size() + word.size() >= kLineWidth) {
      absl::StrAppend(&text, line, "\n");
      line = indent;
    }
    absl::StrAppend(&line, line.size() > indent.size() ? " " : "", Printable(word));
  }
  absl::StrAppend(&text, line, "\n");
}

void AppendTable(std::string& text, const Table& table, size_t most_rows) {
  absl::StrAppend(&text, "\n", table.title, "\n");
  AppendWrapped(text, "  ", table.note);
  if (table.rows.empty()) return;
  const size_t shown = std::min(most_rows, table.rows.size());
  std::vector<std::vector<std::string>> rows(1);
  for (const std::string& heading : table.headings) {
    rows[0].emplace_back(absl::StripPrefix(heading, ">"));
  }
  rows.insert(rows.end(), table.rows.begin(), table.rows.begin() + static_cast<int64_t>(shown));
  std::vector<size_t> widths(table.headings.size());
  for (const auto& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], WidthOf(row[column]));
    }
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - WidthOf(row[column]), ' ');
      const bool is_number = table.headings[column].starts_with('>');
      absl::StrAppend(&line, "  ", is_number ? padding : "", Printable(row[column]),
                      is_number ? "" : padding);
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  if (shown < table.rows.size()) {
    absl::StrAppend(&text, "  and ", table.rows.size() - shown, " more\n");
  }
}

}  // namespace

std::string FormatText(const Document& document, size_t most_rows) {
  std::string text;
  AppendWrapped(text, "", absl::StrCat(document.title, ": ", document.summary));
  if (!document.verdict.empty()) text += "\nVerdict\n";
  for (const Finding& finding : document.verdict) {
    AppendWrapped(text, "  ", finding.text);
    AppendWrapped(text, "    ", finding.advice);
  }
  for (const Table& table : document.tables) {
    AppendTable(text, table, table.is_ranking ? most_rows : table.rows.size());
  }
  return text;
}

}  // namespace troupe::inspect
