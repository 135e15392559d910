// Finds what the families in this folder have defined for an op.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "job/graph/graph.h"
#include "job/ops/fields.h"
#include "job/ops/op_definition.h"

namespace troupe {

// Every kind in job/kinds/ has one.
const OpDefinition& DefinitionOf(const Op& op);
inline const OpDefinition& DefinitionOf(const Node& node) { return DefinitionOf(node.op); }

// An op of each kind, with its default attributes, by name.
std::vector<Op> AllKinds();
// The one of those that has this name, or no op. It is for reading plans and other text.
Op KindNamed(std::string_view name);

void VisitFields(Op& op, FieldVisitor& visitor);
OptionalOperands OptionalOperandsOf(const Op& op);

// Checks the number of inputs and the positions of the optional operands, and then asks the op's
// definition. A loop's types follow from its blocks instead; see job/graph/loop.h.
Inferred InferTypes(const Op& op, const InputTypes& inputs);

// Brings the sizes in a node's attributes in line with its operands, whose shapes have changed.
void Resize(const Graph& graph, Node& node);

// Whether its kernel reads the step or the micro-batch, which a CUDA graph would freeze.
bool ReadsStep(const Op& op);

}  // namespace troupe
