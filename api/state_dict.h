// Named tensors, and their files. For global tensors every rank makes these calls.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "api/tensor.h"

namespace troupe::api {

// A tensor may be listed under several names, of which the first is its root.
using StateDict = std::vector<std::pair<std::string, Tensor>>;

// Writes a safetensors file, whole or not at all, with each logical tensor under its root name.
absl::Status save(const StateDict& tensors, const std::string& path);

// Reads each tensor in place, from any of its names and any numeric type. A rank reads only its own
// shards. If `strict`, the file must have all these tensors and no others. A failure changes
// nothing.
absl::Status load(const StateDict& tensors, const std::string& path, bool strict = true);

}  // namespace troupe::api
