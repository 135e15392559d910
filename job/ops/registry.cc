#include "job/ops/registry.h"

#include <unordered_map>
#include <utility>

#include "absl/base/no_destructor.h"

namespace troupe {

const OpDefinition* FindOp(std::string_view name) {
  using Table = std::unordered_map<std::string_view, OpDefinition>;
  static const absl::NoDestructor<Table> kTable([] {
    Table table;
    for (const auto family :
         {AttentionOps, BatchNormOps, ContractOps, EinsumOps, ElementwiseOps, EmbeddingOps,
          ImageOps, IndexingOps, LogicOps, LossOps, MatmulOps, NormalizationOps, ReductionOps,
          RotaryOps, SelectionOps, ShapeOps, StepOps}) {
      for (OpDefinition& op : family()) table[op.name] = std::move(op);
    }
    return table;
  }());
  const auto found = kTable->find(name);
  return found == kTable->end() ? nullptr : &found->second;
}

}  // namespace troupe
