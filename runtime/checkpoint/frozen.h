// The variables that a run never changes. They are compared with the job's when it resumes, and
// large ones are stored once for all of its checkpoints.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>

#include "base/status.h"
#include "runtime/checkpoint/store.h"
#include "runtime/execute/rank.h"
#include "runtime/execute/state_view.h"

namespace troupe {

using VariableNames = std::set<std::string>;  // Each is a root's.
using Fingerprints = std::map<std::string, uint64_t>;

// Where a job's frozen variables get their values when there is no checkpoint.
struct FrozenSource {
  VariableNames
      loaded;  // Those that --load has. The others come from their init, if they have one.
  std::function<absl::Status(const VariableNames&)> initialize;  // Local.
};

VariableNames FrozenVariablesOf(const proto::Plan& plan);

// The frozen variables for which the job has values that the checkpoint's should be equal to. A
// run that started from --load may resume without it, so an init counts only if it was used before.
VariableNames SuppliedByJob(const proto::Plan& plan, const FrozenSource& source,
                            const proto::Manifest& stored);

// Every rank calls it. A fingerprint depends on the values alone, and not on how they are split.
absl::StatusOr<Fingerprints> FingerprintVariables(const StateView& state, Rank& rank,
                                                  const VariableNames& names);
Fingerprints FingerprintsIn(const proto::Manifest& manifest);

// Refuses unless `stored` has each of the job's fingerprints.
absl::Status CheckSameValues(const Fingerprints& of_job, const Fingerprints& stored);

// Every rank calls it. Makes sure that the manifest's variables with a fingerprint are in a sound
// folder of their own, and returns its name.
absl::StatusOr<std::string> StoreFrozen(const StateView& state, Rank& rank,
                                        const proto::Manifest& manifest,
                                        const CheckpointStore& store, const Notifier& notify);

}  // namespace troupe
