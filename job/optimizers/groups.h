// The groups into which a job divides its variables, each with its own optimiser.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "job/job.pb.h"
#include "job/optimizers/rule.h"

namespace troupe {

struct VariableGroup {
  std::string name;            // Empty for the variables that name no group.
  std::unique_ptr<Rule> rule;  // Null if the job gives no optimiser, which CheckSettings refuses.
  proto::Schedule schedule;
};

// The group of train's own optimiser is the first.
std::vector<VariableGroup> GroupsOf(const proto::Train& train);
// The position of the first group with that name, or the count of groups if there is none.
size_t FindGroup(std::span<const VariableGroup> groups, std::string_view name);

}  // namespace troupe
