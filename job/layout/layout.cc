#include "job/layout/layout.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace troupe {
namespace {

// Without the spaces around it, and then without one pair of parentheses or brackets.
std::string_view Unwrapped(std::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  const bool wrapped = (text.starts_with('(') && text.ends_with(')')) ||
                       (text.starts_with('[') && text.ends_with(']'));
  return wrapped ? text.substr(1, text.size() - 2) : text;
}

}  // namespace

Placement::Placement(std::string name, std::vector<int> ranks, Shape mesh,
                     std::vector<std::string> axis_names)
    : name_(std::move(name)),
      ranks_(std::move(ranks)),
      mesh_(std::move(mesh)),
      axis_names_(std::move(axis_names)),
      index_of_rank_(std::ranges::max(ranks_) + 1, -1) {
  for (int index = 0; index < ranks_.size(); ++index) index_of_rank_[ranks_[index]] = index;
}

std::string Placement::AxisName(int axis) const {
  return axis < axis_names_.size() ? axis_names_[axis] : absl::StrCat("axis ", axis);
}

Shape Placement::CoordinateOf(int rank) const {
  Shape coordinate(mesh_.size());
  int64_t rest = IndexOf(rank);
  for (int axis = axes() - 1; axis >= 0; --axis) {
    coordinate[axis] = rest % mesh_[axis];
    rest /= mesh_[axis];
  }
  return coordinate;
}

std::vector<int> Placement::GroupOf(int rank, const std::vector<int>& axes) const {
  Region members{CoordinateOf(rank), Shape(mesh_.size(), 1)};
  for (const int axis : axes) {
    members.start[axis] = 0;
    members.shape[axis] = mesh_[axis];
  }
  std::vector<int> group;
  ForEachRun(mesh_, members, [&](int64_t first, int64_t count) {
    group.insert(group.end(), ranks_.begin() + first, ranks_.begin() + first + count);
  });
  return group;
}

Layout Canonical(Layout layout, const Shape& shape) {
  const Shape& mesh = layout.placement->mesh();
  for (int axis = 0; axis < mesh.size(); ++axis) {
    if (mesh[axis] == 1) layout.sbp[axis] = Sbp::Broadcast();
  }
  for (Sbp& entry : layout.sbp) {
    if (entry.unit == 1) continue;
    int64_t parts = 1;
    for (int axis = 0; axis < mesh.size(); ++axis) {
      if (layout.sbp[axis].Splits(entry.axis)) parts *= mesh[axis];
    }
    if (shape[entry.axis] / entry.unit % parts == 0) entry.unit = 1;
  }
  return layout;
}

Layout WithoutPartial(Layout layout) {
  std::ranges::replace(layout.sbp, Sbp::Partial(), Sbp::Broadcast());
  return layout;
}

Region ShardOf(const Shape& shape, const Layout& layout, int rank) {
  Region shard = Region::Whole(shape);
  const Shape coordinate = layout.placement->CoordinateOf(rank);
  for (int axis = 0; axis < coordinate.size(); ++axis) {
    const Sbp& entry = layout.sbp[axis];
    if (!entry.is_split()) continue;
    const int64_t parts = layout.placement->mesh()[axis];
    const int64_t blocks = shard.shape[entry.axis] / entry.unit;
    const int64_t index = coordinate[axis];
    shard.start[entry.axis] +=
        (index * (blocks / parts) + std::min(index, blocks % parts)) * entry.unit;
    shard.shape[entry.axis] = (blocks / parts + (index < blocks % parts ? 1 : 0)) * entry.unit;
  }
  return shard;
}

bool IsFirstReplica(const Layout& layout, int rank) {
  const Shape coordinate = layout.placement->CoordinateOf(rank);
  for (int axis = 0; axis < coordinate.size(); ++axis) {
    if (layout.sbp[axis].is_broadcast() && coordinate[axis] != 0) return false;
  }
  return true;
}

absl::StatusOr<Sbps> ParseSbp(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(text);
  Sbps sbp;
  for (std::string_view entry : absl::StrSplit(Unwrapped(lower), ',')) {
    entry = absl::StripAsciiWhitespace(entry);
    int axis = 0;
    if (entry == "b" || entry == "broadcast") {
      sbp.push_back(Sbp::Broadcast());
    } else if (entry == "*") {
      sbp.push_back(Sbp::Any());
    } else if (entry == "p" || entry == "partial" || entry == "partial_sum") {
      sbp.push_back(Sbp::Partial());
    } else if ((absl::ConsumePrefix(&entry, "split") || absl::ConsumePrefix(&entry, "s")) &&
               entry.ends_with(')') && absl::SimpleAtoi(Unwrapped(entry), &axis)) {
      sbp.push_back(Sbp::Split(axis));
    } else {
      return Refusal("cannot read sbp \"", text,
                     "\"; write S(axis), B or P for each mesh axis, as in \"S(0), B\"");
    }
  }
  return sbp;
}

std::string ToString(const Sbp& sbp) {
  if (sbp.is_any()) return "*";
  if (!sbp.is_split()) return sbp.is_partial() ? "P" : "B";
  return absl::StrCat("S(", sbp.axis, sbp.unit == 1 ? "" : absl::StrCat(" by ", sbp.unit), ")");
}

std::string ToString(const Sbps& sbp) {
  return absl::StrJoin(sbp, ", ",
                       [](std::string* out, const Sbp& entry) { *out += ToString(entry); });
}

}  // namespace troupe
