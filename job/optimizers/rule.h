// An optimiser is a rule that emits the ops of an update for a group of variables. To add one, give
// it a message in job.proto, a Rule, and a line in groups.cc.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/shape.h"
#include "base/status.h"
#include "job/job.pb.h"

namespace troupe {

class Update;

// The numbers that reach a rule's ops as data, through ops::UpdateSettings. A plan stays valid when
// they change, unless that changes which state the rule keeps.
struct Hyperparameters {
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0;  // Or the momentum.
  double beta2 = 0;
  double eps = 0;
};

class Rule {
 public:
  virtual ~Rule() = default;

  virtual absl::Status CheckSettings() const = 0;
  virtual absl::Status CheckShape(const Shape& /*shape*/) const { return absl::OkStatus(); }
  virtual Hyperparameters hyperparameters() const = 0;
  // Whether an element's update needs no other element, so that a shard of it takes no collective.
  virtual bool is_elementwise() const { return false; }
  // Each is a tensor of the variable's shape that starts at zero. Checkpoints hold these names.
  virtual std::vector<std::string_view> state_names() const = 0;
  // Gets all the variables of its group that are on one placement.
  virtual void Emit(std::span<Update> updates) const = 0;
};

std::unique_ptr<Rule> SgdRule(const proto::Sgd& sgd);
std::unique_ptr<Rule> AdamRule(const proto::AdamW& adam, bool coupled_decay);
std::unique_ptr<Rule> MuonRule(const proto::Muon& muon);

}  // namespace troupe
