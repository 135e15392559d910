#pragma once

#include <cstdint>
#include <string>

#include "base/shape.h"
#include "base/status.h"
#include "base/stream.h"
#include "job/plan/plan.pb.h"
#include "runtime/execute/state_view.h"

namespace troupe {

// Gives this rank's shard of each variable its value from the safetensors file at `load`, if one is
// named and has it under any of its names, and otherwise from its init. Returns what the user
// should know about names that did not match.
absl::StatusOr<std::string> InitializeVariables(const StateView& state, uint64_t seed,
                                                const std::string& load, Stream& stream);

// `region` of a tensor of normal draws, which depend only on the key and each logical index. They
// are drawn on the host, so that every device starts from the same bits.
void DrawNormal(uint64_t key, double deviation, const Shape& shape, const Region& region,
                float* out);

}  // namespace troupe
