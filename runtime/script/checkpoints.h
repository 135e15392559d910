// A script's checkpoints, which hold its own state beside the ranks'.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/status.h"
#include "runtime/options.pb.h"
#include "runtime/script/plan_cache.h"
#include "runtime/script/script.pb.h"
#include "runtime/session/session.h"

namespace troupe {

// Every rank makes each call, and all get the same status.
class ScriptCheckpoints {
 public:
  ScriptCheckpoints(const proto::RunOptions& options, Rank& rank)
      : options_(options), rank_(rank) {}

  // Locks --checkpoint_dir, and puts the step and the script's state of the newest checkpoint in
  // the reply. The script needs them before its first batch, and so before there is a plan.
  absl::Status Peek(Session& session, const std::string& resume_from, proto::ScriptReply& reply);
  // Once the variables have the script's values. Returns the steps that are done.
  absl::StatusOr<int64_t> Restore(Session& session, const PlanCache& plans);
  // A checkpoint in another folder than --checkpoint_dir is written at once, and leaves out frozen
  // weights that are large.
  absl::Status Write(Session& session, const PlanCache& plans, const std::string& folder,
                     const CheckpointStep& step);

  bool has_folder() const { return !options_.checkpoint_dir().empty(); }

 private:
  absl::Status Open(Session& session, const std::string& folder);
  absl::Status Describe(Session& session, const PlanCache& plans, const std::string& folder);

  const proto::RunOptions& options_;
  Rank& rank_;
  std::string resumed_folder_;       // Empty if there is nothing to resume.
  std::string open_folder_;          // That the session holds.
  std::optional<PlanId> described_;  // The plan that the open folder's checkpoints are of.
};

}  // namespace troupe
