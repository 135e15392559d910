#include "job/kinds/chain.h"

#include <algorithm>
#include <array>
#include <utility>

namespace troupe {

ops::Chain AsChain(const Op& op) {
  if (op.Is(ops::kChain)) return op.As<ops::Chain>();
  const ScalarFunction* function = FindScalarFunction(op.kind());
  if (function == nullptr || op.Is(ops::kIdentity)) return {};
  ChainStep step = {.function = op.kind(), .output = {0}};
  for (int input = 0; input < function->arity; ++input) step.arguments.push_back(FromInput(input));
  if (op.Is(ops::kScale)) step.factor = static_cast<float>(op.As<ops::Scale>().factor);
  ops::Chain chain;
  chain.steps.push_back(std::move(step));
  if (op.Is(ops::kDropout)) chain.dropout = op.As<ops::Dropout>();
  return chain;
}

Op ConvertingChain() { return ops::kChain({.steps = {{ops::kIdentity, {FromInput(0)}, {0}}}}); }

std::optional<std::vector<int>> AssignSlots(const ops::Chain& chain) {
  const auto length = static_cast<int>(chain.steps.size());
  std::vector<int> last_readers(length);
  for (int step = 0; step < length; ++step) {
    for (const ChainArgument& argument : chain.steps[step].arguments) {
      if (argument.is_step) last_readers[argument.index] = step;
    }
  }
  // A step may take the slot of a result that it is the last to read.
  std::array<int, kChainSlots> needed_until = {};
  std::vector<int> slots(length, -1);
  for (int step = 0; step < length; ++step) {
    if (last_readers[step] <= step + 1) continue;
    auto* slot = std::ranges::min_element(needed_until);
    if (*slot > step) return std::nullopt;
    *slot = last_readers[step];
    slots[step] = static_cast<int>(slot - needed_until.begin());
  }
  return slots;
}

}  // namespace troupe
