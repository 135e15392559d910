// Describes a run's state, and compares that with what a checkpoint describes.
#pragma once

#include <cstdint>
#include <string>

#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/checkpoint/manifest.pb.h"

namespace troupe {

inline constexpr uint32_t kCheckpointFormat = 2;

// At step 0.
proto::Manifest ManifestOf(const proto::Plan& plan, int ranks, int64_t batches_per_epoch);
void SetStep(proto::Manifest& manifest, int64_t step);

// Refuses `stored` unless it has just the tensors of `current`.
absl::Status CheckSameModel(const proto::Manifest& stored, const proto::Manifest& current);

// A key names a tensor in the files.
inline std::string KeyOfVariable(const std::string& name) { return "variable/" + name; }

// Calls visit(key, tensor) for each tensor of a Plan or a Manifest.
template <typename Holder, typename Visit>
absl::Status ForEachStateTensor(const Holder& holder, Visit visit) {
  for (const auto& tensor : holder.variable()) {
    TROUPE_RETURN_IF_ERROR(visit(KeyOfVariable(tensor.name(0)), tensor));
  }
  for (const auto& tensor : holder.optimizer_state()) {
    TROUPE_RETURN_IF_ERROR(visit(absl::StrCat("optimizer/", tensor.name(0)), tensor));
  }
  return absl::OkStatus();
}

}  // namespace troupe
