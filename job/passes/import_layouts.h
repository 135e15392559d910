// Reads the placements and SBP that a job names.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/graph/graph.h"

namespace troupe {

class PlacementTable {
 public:
  // Adds the job's placements, and that of all ranks, to `graph`.
  static absl::StatusOr<PlacementTable> Import(const JobFile& file, int ranks, Graph& graph);

  // With no name, `fallback`, or else the job's default.
  absl::StatusOr<const Placement*> Find(const std::string& name,
                                        const Placement* fallback = nullptr) const;

 private:
  const Placement* default_ = nullptr;
  std::map<std::string, const Placement*> by_name_;
};

// The canonical layout that `sbp` names for a tensor of this type. With no text, broadcast.
absl::StatusOr<Layout> ImportLayout(std::string_view sbp, const Placement* placement,
                                    const TensorType& type, bool may_be_partial,
                                    bool may_be_any = false);

}  // namespace troupe
