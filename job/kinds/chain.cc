#include "job/kinds/chain.h"

#include <algorithm>

namespace troupe {

static_assert([] {
  for (size_t index = 0; index < kScalarFunctions.size(); ++index) {
    if (static_cast<size_t>(kScalarFunctions[index].function) != index) return false;
  }
  return true;
}());

ops::Chain AsChain(const Op& op) {
  if (op.Is(ops::kChain)) return op.As<ops::Chain>();
  const auto* row = std::ranges::find(kScalarFunctions, op.kind(), &ScalarFunctionRow::kind);
  if (row == kScalarFunctions.end() || op.Is(ops::kIdentity)) return {};
  ChainStep step = {
      .function = row->function, .input = row->arity == 2 ? 1 : ChainStep::kNone, .output = 0};
  if (op.Is(ops::kScale)) step.factor = static_cast<float>(op.As<ops::Scale>().factor);
  if (op.Is(ops::kDropout)) return {{step}, op.As<ops::Dropout>()};
  return {{step}};
}

}  // namespace troupe
