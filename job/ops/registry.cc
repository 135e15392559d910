#include "job/ops/registry.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "absl/base/no_destructor.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

const OpTable& Table() {
  static const absl::NoDestructor<OpTable> kTable([] {
    OpTable table;
    for (const auto define : {DefineAttentionOps,     DefineBatchNormOps,      DefineContractOps,
                              DefineControlOps,       DefineEinsumOps,         DefineElementwiseOps,
                              DefineEmbeddingOps,     DefineImageOps,          DefineIndexingOps,
                              DefineLogicOps,         DefineLossOps,           DefineMatmulOps,
                              DefineNormalizationOps, DefineReductionOps,      DefineRotaryOps,
                              DefineRoutedMatmulOps,  DefineScalarFunctionOps, DefineSelectionOps,
                              DefineShapeOps,         DefineSourceOps,         DefineStepOps}) {
      define(table);
    }
    return table;
  }());
  return *kTable;
}

// Passes ask this many times for each node, and the table's own search divides. Abseil's flat map
// cannot serve: under a sanitizer its layout differs from that in the prebuilt library.
const OpTable::Entry& EntryOf(const Op& op) {
  constexpr size_t kSlots = 1024;
  static const auto kIndex = [] {
    std::array<std::pair<uint64_t, const OpTable::Entry*>, kSlots> index{};
    for (const auto& [id, entry] : Table().kinds) index[id % kSlots] = {id, &entry};
    return index;
  }();
  const auto& [id, entry] = kIndex[op.kind().id() % kSlots];
  return id == op.kind().id() && entry != nullptr ? *entry : Table().kinds.at(op.kind().id());
}

// Whether the optional operands are the last of `total`, each at a position of its own.
bool AreLast(const OptionalOperands::Side& optional, size_t total) {
  if (optional.count == 0) return true;
  return std::popcount(optional.positions) == optional.count &&
         std::bit_width(optional.positions) == total &&
         std::countr_zero(optional.positions) + optional.count == total;
}

}  // namespace

void OpTable::Define(proto::Op::KindCase kind, JobOp op) { job_ops[kind] = std::move(op); }

OpTable::Entry& OpTable::Add(const Op& prototype, OpDefinition definition) {
  return kinds[prototype.kind().id()] = {std::move(definition), prototype};
}

const JobOp* FindJobOp(proto::Op::KindCase kind) {
  const auto found = Table().job_ops.find(kind);
  return found == Table().job_ops.end() ? nullptr : &found->second;
}

const OpDefinition& DefinitionOf(const Op& op) { return EntryOf(op).definition; }

std::vector<Op> AllKinds() {
  std::vector<Op> all;
  for (const auto& [id, entry] : Table().kinds) all.push_back(entry.prototype);
  std::ranges::sort(all, {}, &Op::name);
  return all;
}

Op KindNamed(std::string_view name) {
  const auto found = Table().kinds.find(OpKind::IdOf(name));
  return found == Table().kinds.end() ? Op() : found->second.prototype;
}

void VisitFields(Op& op, FieldVisitor& visitor) {
  if (const auto visit = EntryOf(op).visit_fields) visit(op, visitor);
}

OptionalOperands OptionalOperandsOf(const Op& op) {
  const auto find = EntryOf(op).optional_operands;
  return find != nullptr ? find(op) : OptionalOperands();
}

Inferred InferTypes(const Op& op, const InputTypes& inputs) {
  const OpTable::Entry& entry = EntryOf(op);
  const OpDefinition& definition = entry.definition;
  const OptionalOperands optional =
      entry.optional_operands != nullptr ? entry.optional_operands(op) : OptionalOperands();
  const size_t least = definition.inputs + optional.inputs.count;
  if (!definition.infer || inputs.size() < least ||
      (inputs.size() > least && !definition.variadic) || !AreLast(optional.inputs, inputs.size())) {
    return std::nullopt;
  }
  Inferred types = definition.infer(op, inputs);
  if (types && !AreLast(optional.outputs, types->size())) return std::nullopt;
  return types;
}

void Resize(const Graph& graph, Node& node) {
  if (const auto& resize = DefinitionOf(node).resize) resize(node.op, graph.ShapesOf(node));
}

bool ReadsStep(const Op& op) {
  const auto reads = DefinitionOf(op).reads_step;
  return reads != nullptr && reads(op);
}

}  // namespace troupe
