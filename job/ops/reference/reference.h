#pragma once

#include <string>
#include <string_view>

#include "base/status.h"

namespace troupe {

inline constexpr std::string_view kRegenerateOpReference =
    "./dev bazel run //job/ops/reference:print > docs/ops.md";

// The text of docs/ops.md, from the schema's comments and the op definitions. Fails if an op lacks
// either, or if they disagree on its inputs. Reads the schema from Bazel's runfiles.
absl::StatusOr<std::string> OpReference();

}  // namespace troupe
