#include "runtime/drivers/average_file.h"

#include <map>
#include <span>

#include "comm/host_collectives.h"
#include "job/optimizers/state_names.h"

namespace troupe {

AverageFile::AverageFile(const proto::Plan& plan) : plan_(plan), tensors_(plan.variable()) {
  std::map<std::string, const proto::StoredTensor*> state;
  for (const proto::StoredTensor& tensor : plan.optimizer_state()) state[tensor.name(0)] = &tensor;
  for (proto::StoredTensor& variable : tensors_) {
    const std::string name = variable.name(0);
    const auto average = state.find(StateName(name, kAverage));
    if (average == state.end()) continue;
    variable = *average->second;
    variable.set_name(0, name);
    averaged_steps_ = state.at(StateName(name, kAveragedSteps));
  }
}

absl::Status AverageFile::Open(const std::string& path, const Metadata& metadata) {
  if (averaged_steps_ == nullptr) {
    return Refusal("--save_average has nothing to write: give the job's train an `average {}`");
  }
  TROUPE_ASSIGN_OR_RETURN(file_, TensorFile::Open(path, plan_, tensors_, metadata));
  return absl::OkStatus();
}

absl::Status AverageFile::Write(Rank& rank, const Session& session, PlanId id) {
  absl::Status status;
  if (averaged_steps_->has_shard()) {
    float steps = 0;
    status = session.Read(id, *averaged_steps_, std::as_writable_bytes(std::span(&steps, 1)));
    if (steps == 0) {
      status.Update(Refusal("--save_average has nothing to write: no step has made an update"));
    }
  }
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank.host, status));
  return file_.Write(rank, session.state(id));
}

}  // namespace troupe
