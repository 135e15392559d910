#include "runtime/kernels/kernel_table.h"

#include <algorithm>
#include <optional>

namespace troupe {
namespace {

std::optional<size_t> FirstRefused(const std::vector<Operand>& operands,
                                   const std::vector<DTypeSet>& accepted) {
  for (size_t i = 0; i < operands.size(); ++i) {
    if ((accepted[std::min(i, accepted.size() - 1)] & Only(operands[i].dtype)) == 0) return i;
  }
  return std::nullopt;
}

}  // namespace

void KernelTable::Add(OpKind kind, OperandTypes types, Factory factory) {
  entries_[kind.id()] = {std::move(types), std::move(factory)};
}

KernelOrError KernelTable::NewKernel(const KernelSpec& spec) const {
  const auto missing = [&](const auto&... detail) {
    return Refusal("there is no ", device_, " kernel for '", spec.op.name(), "'", detail...);
  };
  const auto found = entries_.find(spec.op.kind().id());
  if (found == entries_.end()) return missing();
  const Entry& entry = found->second;
  if (const auto index = FirstRefused(spec.inputs, entry.types.inputs)) {
    return missing(" with ", NameOf(spec.inputs[*index].dtype), " as input ", *index);
  }
  if (const auto index = FirstRefused(spec.outputs, entry.types.outputs)) {
    return missing(" with ", NameOf(spec.outputs[*index].dtype), " as output ", *index);
  }
  KernelOrError kernel = entry.factory(spec);
  if (!kernel.ok()) return Annotate(kernel.status(), spec.op.name());
  return kernel;
}

}  // namespace troupe
