#include "job/search/mesh.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/nearest.h"

namespace troupe {

absl::StatusOr<Mesh> ParseMesh(std::string_view text, int ranks) {
  const std::array<std::string, 6> kinds = {"data",    "tensor", "pipeline",
                                            "context", "expert", "replica"};
  const auto refuse = [&](const auto&... why) { return Refusal("--layout=", text, ": ", why...); };
  std::array<int64_t, 6> sizes{};
  for (const std::string_view entry : absl::StrSplit(text, ',')) {
    const std::pair<std::string_view, std::string_view> sides =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    const std::string kind = absl::AsciiStrToLower(absl::StripAsciiWhitespace(sides.first));
    const auto known = std::ranges::find(kinds, kind);
    if (known == kinds.end()) {
      return refuse(
          "write auto, or sizes for data, tensor, pipeline, context, expert and replica, not '",
          kind, "'", SuggestNearest(kind, kinds));
    }
    int64_t& size = sizes[known - kinds.begin()];
    if (size != 0) return refuse("names ", kind, " twice");
    if (!absl::SimpleAtoi(sides.second, &size) || size == 0 || size < -1) {
      return refuse(kind, " needs a size of 1 or more, or -1, as in ", kind, "=2");
    }
  }
  if (std::ranges::count(sizes, -1) > 1) return refuse("only one size may be -1");
  std::ranges::replace(sizes, 0, 1);
  int64_t rest = ranks;
  for (const int64_t size : sizes) {
    if (size > 0) rest = rest % size == 0 ? rest / size : 0;
  }
  if (rest == 0 || (rest != 1 && std::ranges::count(sizes, -1) == 0)) {
    return refuse("the sizes must multiply to the run's ", ranks, ranks == 1 ? " rank" : " ranks");
  }
  std::ranges::replace(sizes, -1, rest);
  return Mesh{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]};
}

std::string ToString(const Mesh& mesh) {
  std::string text =
      absl::StrCat("data=", mesh.data, ",tensor=", mesh.tensor, ",pipeline=", mesh.pipeline);
  for (const auto& [kind, size] :
       {std::pair("context", mesh.context), {"expert", mesh.expert}, {"replica", mesh.replica}}) {
    if (size > 1) absl::StrAppend(&text, ",", kind, "=", size);
  }
  return text;
}

}  // namespace troupe
