// A script's jobs, and a plan of one for each shape of batch.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/layout/layout.h"
#include "job/search/strategy.h"
#include "runtime/script/script.pb.h"
#include "runtime/session/session.h"

namespace troupe {

// Completes a strategy for a job, from the command's flags.
using ChooseStrategy = std::function<absl::StatusOr<Strategy>(const JobFile&, Strategy given)>;

struct ScriptProgram {
  JobFile file;
  bool trains = false;
};
using ScriptPrograms = std::map<int64_t, ScriptProgram>;

// The first plan decides how the variables lie, and all later ones are laid out to suit. Every rank
// makes each call, and all get the same status.
class PlanCache {
 public:
  struct Key {
    int64_t program = 0;
    std::vector<Shape> shapes;  // Of its inputs.
    bool average = false;

    bool operator==(const Key&) const = default;
  };

  PlanCache(const ScriptPrograms& programs, Session& session, Rank& rank, ChooseStrategy choose)
      : programs_(programs), session_(session), rank_(rank), choose_(std::move(choose)) {}

  // Compiles the plan unless it is kept. The first must be of a program that trains.
  absl::StatusOr<PlanId> Get(const Key& key);
  // The plan that names all the state, which is never dropped, and its job.
  PlanId state_plan() const { return *state_plan_; }
  const proto::Job& state_job() const { return programs_.at(state_program_).file.job; }
  // No plan is dropped while it is traced.
  void Pin(PlanId id) { pinned_ = id; }
  int64_t compilations() const { return compilations_; }

 private:
  struct Entry {
    Key key;
    PlanId id;
    int64_t ops = 0;
    int64_t output_bytes = 0;
  };

  absl::StatusOr<JobFile> LayOut(const Key& key);
  absl::StatusOr<proto::Plan> Compile(const Key& key);
  int64_t MicroBatchesFor(int64_t rows) const;
  void DropLeastRecent();

  const ScriptPrograms& programs_;
  Session& session_;
  Rank& rank_;
  const ChooseStrategy choose_;

  // These four are the first plan's.
  std::optional<Strategy> strategy_;
  int64_t first_program_ = 0;
  int64_t micro_batch_rows_ = 0;
  std::map<std::string, Sbps> stored_;  // Of its variables and optimiser state.

  int64_t micro_batches_ = 1;            // That were asked for or chosen.
  std::map<int64_t, JobFile> laid_out_;  // By program.
  std::list<Entry> entries_;             // The most recently used is first.
  std::optional<PlanId> state_plan_;
  int64_t state_program_ = 0;
  std::optional<PlanId> pinned_;
  int64_t compilations_ = 0;
};

}  // namespace troupe
