#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace troupe {

// Lists names for a message, as in "a, b, c, d, e and 7 more".
inline std::string ListOf(std::span<const std::string> names) {
  constexpr size_t kListed = 5;
  return absl::StrCat(
      absl::StrJoin(names.first(std::min(names.size(), kListed)), ", "),
      names.size() > kListed ? absl::StrCat(" and ", names.size() - kListed, " more") : "");
}

}  // namespace troupe
