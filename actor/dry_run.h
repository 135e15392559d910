#pragma once

#include "actor/program.h"
#include "base/status.h"

namespace troupe {

// Shows that a program is well formed and that each firing can take its place in the order, in
// every step. Streams that follow their parts of that order then cannot deadlock. Takes time
// linear in the ports of all firings.
absl::Status DryRun(const ActorProgram& program);

}  // namespace troupe
