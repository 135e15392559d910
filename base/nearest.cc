#include "base/nearest.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"

namespace troupe {
namespace {

// Insertions, deletions, replacements and swaps of neighbours count one each.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<size_t> previous = row;
  std::vector<size_t> before_previous = row;
  for (size_t i = 1; i <= a.size(); ++i) {
    before_previous.swap(previous);
    previous.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = previous[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1);
      row[j] = std::min({replace, previous[j] + 1, row[j - 1] + 1});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], before_previous[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string SuggestNearest(std::string_view wrong, std::span<const std::string> known) {
  constexpr size_t kLongestCompared = 200;
  if (wrong.size() > kLongestCompared) return "";
  const std::string* nearest = nullptr;
  size_t limit = wrong.size() / 3 + 1;
  for (const std::string& name : known) {
    if (name.size() > wrong.size() + limit) continue;
    const size_t distance = EditDistance(wrong, name);
    if (distance < limit || (distance == limit && nearest == nullptr && limit < wrong.size())) {
      limit = distance;
      nearest = &name;
    }
  }
  return nearest == nullptr ? "" : absl::StrCat("; did you mean '", *nearest, "'?");
}

}  // namespace troupe
