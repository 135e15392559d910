#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "base/shape.h"
#include "base/status.h"
#include "base/stream.h"
#include "job/plan/plan.pb.h"
#include "runtime/data/safetensors.h"
#include "runtime/execute/state_view.h"

namespace troupe {

// Where variables get their first values: from the file, if there is one and it has them under any
// of their names, and otherwise from their init.
struct InitialValues {
  uint64_t seed = 0;
  const SafetensorsReader* file = nullptr;

  bool IsInFile(const proto::StoredTensor& variable) const;
};

// Gives this rank's shard of each variable its value. Returns what the user should know about names
// that did not match.
absl::StatusOr<std::string> InitializeVariables(const StateView& state, const InitialValues& values,
                                                Stream& stream);
// The same for only the named ones, each of which is in the file or has an init.
absl::Status InitializeSome(const StateView& state, const InitialValues& values,
                            const std::set<std::string>& names, Stream& stream);

// `region` of a tensor of normal draws, which depend only on the key and each logical index. They
// are drawn on the host, so that every device starts from the same bits.
void DrawNormal(uint64_t key, double deviation, const Shape& shape, const Region& region,
                float* out);

}  // namespace troupe
