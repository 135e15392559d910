#include "job/passes/import_layouts.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/nearest.h"
#include "job/ops/checks.h"

namespace troupe {
namespace {

absl::StatusOr<std::vector<int>> RanksOf(const proto::Placement& placement, int run_ranks) {
  std::vector<int> ranks;
  if (placement.ranks().empty()) {
    ranks.resize(run_ranks);
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  std::vector<bool> seen(run_ranks);
  for (const int64_t rank : placement.ranks()) {
    if (rank < 0 || rank >= run_ranks) {
      return Refusal("names rank ", rank, ", but the run has ", run_ranks,
                     run_ranks == 1 ? " rank" : " ranks", "; set mpirun -n, or --ranks");
    }
    if (seen[rank]) return Refusal("names rank ", rank, " twice");
    seen[rank] = true;
    ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

absl::StatusOr<Placement> ImportPlacement(const proto::Placement& placement, int run_ranks) {
  TROUPE_ASSIGN_OR_RETURN(std::vector<int> ranks, RanksOf(placement, run_ranks));
  const Shape written(placement.mesh().begin(), placement.mesh().end());
  if (written.size() > kMaxMeshAxes) return Refusal("a mesh has at most ", kMaxMeshAxes, " axes");
  Shape mesh = written.empty() ? Shape{-1} : written;
  const auto free = std::ranges::find(mesh, -1);
  if (free != mesh.end()) *free = 1;
  const bool positive = std::ranges::min(mesh) > 0 && CheckShape(mesh).ok();
  if (positive && free != mesh.end()) *free = std::ssize(ranks) / ElementCount(mesh);
  if (!positive || ElementCount(mesh) != ranks.size()) {
    return Refusal("cannot arrange ", ranks.size(), ranks.size() == 1 ? " rank" : " ranks",
                   " as mesh ", ToString(written));
  }
  if (!placement.axis_names().empty() && placement.axis_names_size() != mesh.size()) {
    return Refusal("has ", placement.axis_names_size(), " axis_names for mesh ", ToString(mesh));
  }
  if (!placement.device().empty() && placement.device() != "cpu" && placement.device() != "cuda") {
    return Refusal("device must be \"cpu\" or \"cuda\", not \"", placement.device(), "\"");
  }
  return Placement(placement.name(), std::move(ranks), std::move(mesh),
                   {placement.axis_names().begin(), placement.axis_names().end()});
}

}  // namespace

absl::StatusOr<PlacementTable> PlacementTable::Import(const JobFile& file, int ranks,
                                                      Graph& graph) {
  PlacementTable table;
  for (int index = 0; index < file.job.placement_size(); ++index) {
    const proto::Placement& written = file.job.placement(index);
    const std::string where =
        absl::StrCat(file.Where(file.placement_lines, index), ": placement '", written.name(), "'");
    absl::StatusOr<Placement> placement = ImportPlacement(written, ranks);
    if (!placement.ok()) return Annotate(placement.status(), where);
    const Placement* interned = graph.Intern(*std::move(placement));
    if (!table.by_name_.emplace(written.name(), interned).second) {
      return Refusal(where, ": is defined twice");
    }
    if (index == 0) table.default_ = interned;
  }
  proto::Placement all;
  all.set_name("all ranks");
  TROUPE_ASSIGN_OR_RETURN(Placement all_ranks, ImportPlacement(all, ranks));
  graph.all_ranks = graph.Intern(std::move(all_ranks));
  if (table.default_ == nullptr) table.default_ = graph.all_ranks;
  return table;
}

absl::StatusOr<const Placement*> PlacementTable::Find(const std::string& name,
                                                      const Placement* fallback) const {
  if (name.empty()) return fallback != nullptr ? fallback : default_;
  if (const auto found = by_name_.find(name); found != by_name_.end()) return found->second;
  std::vector<std::string> known;
  known.reserve(by_name_.size());
  for (const auto& entry : by_name_) known.push_back(entry.first);
  return Refusal("there is no placement '", name, "'", SuggestNearest(name, known));
}

absl::StatusOr<Layout> ImportLayout(std::string_view sbp, const Placement* placement,
                                    const TensorType& type, bool may_be_partial, bool may_be_any) {
  const Shape& shape = type.shape;
  if (sbp.empty()) return Layout::Uniform(placement, Sbp::Broadcast());
  TROUPE_ASSIGN_OR_RETURN(Sbps entries, ParseSbp(sbp));
  if (entries.size() != placement->axes()) {
    return Refusal("sbp \"", sbp, "\" needs one entry for each axis of mesh ",
                   ToString(placement->mesh()), " of placement '", placement->name(), "'");
  }
  for (Sbp& entry : entries) {
    if (entry.is_partial() && (!may_be_partial || type.dtype == DType::kBool)) {
      return Refusal("sbp \"", sbp, "\": a variable or a BOOL tensor cannot be P");
    }
    if (entry.is_any() && !may_be_any)
      return Refusal("sbp \"", sbp, "\": only an op's output can leave a mesh axis open with *");
    if (!entry.is_split()) continue;
    const absl::StatusOr<int64_t> axis = ResolveAxis(entry.axis, shape);
    if (!axis.ok()) return Annotate(axis.status(), absl::StrCat("sbp \"", sbp, "\""));
    entry.axis = static_cast<int>(*axis);
  }
  return Canonical({placement, std::move(entries)}, shape);
}

}  // namespace troupe
