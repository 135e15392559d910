#include "runtime/cuda/columns.cuh"

namespace troupe::cuda {
namespace {

// A task is one column of one matrix.
__global__ void AddParts(Teams teams, ColumnTiling tiling, SumTargets parts, SumTargets results) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t first =
        team.task / tiling.width * tiling.parts * tiling.width + team.task % tiling.width;
#pragma unroll
    for (int sum = 0; sum < SumTargets::kMost; ++sum) {
      if (results.of[sum] == nullptr) continue;
      float total = 0;
      team.ForEach(tiling.parts,
                   [&](int64_t part) { total += parts.of[sum][first + part * tiling.width]; });
      total = team.Sum(total);
      if (team.leads()) results.of[sum][team.task] = total;
    }
  });
}

}  // namespace

ColumnSums::ColumnSums(const ColumnTiling& tiling) : tiling_(tiling), add_parts_(AddParts) {}

absl::Status ColumnSums::Run(const Launch& launch, const SumTargets& results,
                             absl::FunctionRef<absl::Status(const SumTargets&)> start) const {
  if (tiling_.parts == 1) return start(results);
  const int64_t columns = tiling_.matrices * tiling_.width;
  std::span<std::byte> workspace = launch.workspace;
  SumTargets parts;
  for (int sum = 0; sum < SumTargets::kMost; ++sum) {
    if (results.of[sum] == nullptr) continue;
    TROUPE_ASSIGN_OR_RETURN(void* scratch,
                            TakeScratch(workspace, columns * tiling_.parts * sizeof(float)));
    parts.of[sum] = static_cast<float*>(scratch);
  }
  TROUPE_RETURN_IF_ERROR(start(parts));
  const Teams teams = Teams::ForColumns(columns, tiling_.parts);
  return add_parts_.Start(*launch.stream, teams.blocks(), teams, tiling_, parts, results);
}

}  // namespace troupe::cuda
