#pragma once

#include <string_view>
#include <vector>

#include "job/graph/op_definition.h"

namespace troupe {

// Null if there is no such op.
const OpDefinition* FindOp(std::string_view name);

// The families, a file each.
std::vector<OpDefinition> AttentionOps();
std::vector<OpDefinition> BatchNormOps();
std::vector<OpDefinition> ContractOps();
std::vector<OpDefinition> EinsumOps();
std::vector<OpDefinition> ElementwiseOps();
std::vector<OpDefinition> EmbeddingOps();
std::vector<OpDefinition> ImageOps();
std::vector<OpDefinition> IndexingOps();
std::vector<OpDefinition> LogicOps();
std::vector<OpDefinition> LossOps();
std::vector<OpDefinition> MatmulOps();
std::vector<OpDefinition> NormalizationOps();
std::vector<OpDefinition> ReductionOps();
std::vector<OpDefinition> RotaryOps();
std::vector<OpDefinition> SelectionOps();
std::vector<OpDefinition> ShapeOps();
std::vector<OpDefinition> StepOps();

}  // namespace troupe
