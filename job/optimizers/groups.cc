#include "job/optimizers/groups.h"

#include <algorithm>

namespace troupe {
namespace {

// Train and VariableGroup have the same choice of optimisers.
template <typename Message>
std::unique_ptr<Rule> RuleOf(const Message& message) {
  switch (message.optimizer_case()) {
    case Message::kSgd:
      return SgdRule(message.sgd());
    case Message::kAdamw:
      return AdamRule(message.adamw(), /*coupled_decay=*/false);
    case Message::kAdam:
      return AdamRule(message.adam(), /*coupled_decay=*/true);
    case Message::kMuon:
      return MuonRule(message.muon());
    case Message::OPTIMIZER_NOT_SET:
      break;
  }
  return nullptr;
}

}  // namespace

std::vector<VariableGroup> GroupsOf(const proto::Train& train) {
  std::vector<VariableGroup> groups;
  groups.push_back({"", RuleOf(train), train.schedule()});
  for (const proto::VariableGroup& group : train.group()) {
    groups.push_back(
        {group.name(), RuleOf(group), group.has_schedule() ? group.schedule() : train.schedule()});
  }
  return groups;
}

size_t FindGroup(std::span<const VariableGroup> groups, std::string_view name) {
  return std::ranges::find(groups, name, &VariableGroup::name) - groups.begin();
}

}  // namespace troupe
