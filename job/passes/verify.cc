#include "job/passes/verify.h"

#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "job/graph/loop.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/step.h"
#include "job/ops/infer.h"
#include "job/ops/registry.h"
#include "job/ops/serialize.h"

namespace troupe {
namespace {

std::string ToString(const TensorType& type) {
  return absl::StrCat(NameOf(type.dtype), " ", troupe::ToString(type.shape));
}

// Whether the operands' SBP along one mesh axis, inputs first, is what cutting `factor` gives.
bool Cuts(const Factor& factor, const OperandShapes& operands, const Sbps& entries) {
  int first_split = -1;
  for (int operand = 0; operand < entries.size(); ++operand) {
    const Sbp& entry = entries[operand];
    const int axis = factor.axes[operand];
    if (axis == Factor::kAbsent) {
      if (operand < operands.inputs ? !entry.is_broadcast() : !entry.is_partial()) return false;
      continue;
    }
    if (!entry.Splits(axis)) return false;
    if (first_split < 0) first_split = operand;
    // Axes of one size must be dealt out in the same blocks.
    const Sbp& first = entries[first_split];
    const bool same_size =
        (*operands.shapes[operand])[axis] == (*operands.shapes[first_split])[first.axis];
    if (same_size && entry.unit != first.unit) return false;
  }
  return true;
}

// Whether just these inputs are partial sums, and all the outputs.
bool PassesTerms(const std::vector<int>& linear_in, int inputs, const Sbps& entries) {
  for (int operand = 0; operand < entries.size(); ++operand) {
    const bool partial = operand >= inputs || std::ranges::count(linear_in, operand) > 0;
    if (partial ? !entries[operand].is_partial() : !entries[operand].is_broadcast()) return false;
  }
  return true;
}

uint64_t Mix(uint64_t hash, uint64_t word) {
  return (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
}

uint64_t HashOfTypeAndSbp(const Value& value) {
  uint64_t hash = Mix(0, value.type.shape.size() << 16U | value.layout.sbp.size() << 8U |
                             static_cast<size_t>(value.type.dtype));
  for (const int64_t size : value.type.shape) hash = Mix(hash, size);
  for (const Sbp& entry : value.layout.sbp) {
    hash = Mix(hash, static_cast<uint64_t>(entry.axis) << 8U | static_cast<uint64_t>(entry.kind));
    hash = Mix(hash, entry.unit);
  }
  return hash;
}

// Each check says what is wrong with a node, or nothing.
class Verifier {
 public:
  explicit Verifier(const Graph& graph, VerifiedNodes* verified = nullptr)
      : graph_(graph), verified_(verified), defined_(graph.values.size()) {
    if (verified != nullptr) verified->resize(graph.values.size());
  }

  std::string Run() {
    for (size_t position = 0; position < graph_.nodes.size(); ++position) {
      PrefetchAfter(position);
      const Node& node = graph_.nodes[position];
      std::string flaw = CheckOrderAndPlacement(node);
      if (flaw.empty()) flaw = CheckOperands(node);
      if (flaw.empty()) continue;
      return absl::StrCat(troupe::ToString(node.op), " for ",
                          graph_.origins[node.origin].description, " ", flaw);
    }
    for (const NamedValue& output : graph_.outputs) {
      if (!IsDefined(output.value))
        return absl::StrCat("the result '", output.name, "' is not defined");
    }
    return {};
  }

 private:
  // What a value's readers need of it, in one place, because a Value is spread over the heap.
  struct Defined {
    const Placement* placement = nullptr;
    uint64_t hash = 0;
    bool per_micro_batch = false;
    bool exists = false;
  };

  // In a large graph each pointer from a node to its output's shape misses the cache, and that was
  // most of the cost. So each is followed a few nodes ahead of the next.
  void PrefetchAfter(size_t position) const {
    constexpr size_t kLead = 4;
    if (position + 3 * kLead >= graph_.nodes.size()) return;
    const auto ahead = [&](size_t hops) -> const Node& {
      return graph_.nodes[position + hops * kLead];
    };
    __builtin_prefetch(&ahead(3).op);
    __builtin_prefetch(&ahead(3).outputs);
    __builtin_prefetch(&ahead(3).per_micro_batch);
    for (const ValueId output : ahead(2).outputs) {
      __builtin_prefetch(&graph_.type(output));
      __builtin_prefetch(&graph_.values[output].per_micro_batch);
    }
    for (const ValueId output : ahead(1).outputs) __builtin_prefetch(graph_.shape(output).data());
  }

  bool IsDefined(ValueId value) const {
    return value >= 0 && value < defined_.size() && defined_[value].exists;
  }
  bool HasLayouts(const Node& node) const {
    return node.outputs.empty() || !graph_.layout(node.outputs[0]).sbp.empty();
  }

  // Marks the node's outputs as defined.
  std::string CheckOrderAndPlacement(const Node& node) {
    const bool placed = HasLayouts(node);
    for (const ValueId input : node.inputs) {
      if (!IsDefined(input)) return "reads a value that is not defined yet";
      if (defined_[input].per_micro_batch && !node.per_micro_batch)
        return "runs once a step but reads a micro-batch";
      if (placed && !node.Is(ops::kReshard) && defined_[input].placement != node.placement)
        return "reads a value on another placement";
    }
    for (const ValueId output : node.outputs) {
      if (defined_[output].exists) return "defines a value again";
      const Value& value = graph_.values[output];
      const Layout& layout = value.layout;
      defined_[output] = {layout.placement, HashOfTypeAndSbp(value), value.per_micro_batch, true};
      if (layout.placement != node.placement) return "writes a value on another placement";
      if (placed && layout.sbp.size() != node.placement->axes())
        return "writes a value with no layout";
      for (const Sbp& entry : layout.sbp) {
        if (entry.is_split() && !HasAxis(value.type.shape, entry.axis))
          return "splits an axis that its output lacks";
        if (entry.is_partial() && value.type.dtype == DType::kBool)
          return "writes a partial sum of BOOL";
      }
    }
    return {};
  }

  uint64_t HashOperands(const Node& node) const {
    uint64_t hash = node.inputs.size();
    for (const ValueId input : node.inputs) hash = Mix(hash, defined_[input].hash);
    for (const ValueId output : node.outputs) hash = Mix(hash, defined_[output].hash);
    return hash;
  }

  std::string CheckOperands(const Node& node) {
    const bool remembers = verified_ != nullptr && !node.loop && !node.outputs.empty();
    VerifiedNode* known = remembers ? &(*verified_)[node.outputs[0]] : nullptr;
    const uint64_t operands = remembers ? HashOperands(node) : 0;
    if (remembers && known->operands == operands && known->op.IsCopyOf(node.op)) return {};
    std::string flaw = CheckTypes(node);
    if (flaw.empty()) flaw = node.loop ? CheckLoop(node) : CheckSignature(node);
    if (remembers && flaw.empty()) *known = {node.op, operands};
    return flaw;
  }

  std::string TypesOf(const ValueIds& values) const {
    const auto append = [&](std::string* text, ValueId value) {
      *text += ToString(graph_.type(value));
    };
    return absl::StrCat("(", absl::StrJoin(values, ", ", append), ")");
  }

  std::string CheckTypes(const Node& node) const {
    if (node.loop && (node.inputs.size() < node.loop->states ||
                      node.loop->body.outputs.size() < node.loop->states)) {
      return "lacks some of its states";
    }
    const Inferred types = node.loop ? node.loop->ResultTypes(graph_, node.inputs)
                                     : InferTypes(node.op, {graph_, node.inputs});
    if (!types) return absl::StrCat("cannot take ", TypesOf(node.inputs));
    if (types->size() != node.outputs.size()) {
      return absl::StrCat("has ", node.outputs.size(), " outputs, but should have ", types->size());
    }
    for (size_t index = 0; index < types->size(); ++index) {
      const TensorType& type = graph_.type(node.outputs[index]);
      if (SameType(type, (*types)[index])) continue;
      return absl::StrCat("has ", ToString(type), " as output ", index, ", but ",
                          TypesOf(node.inputs), " give ", ToString((*types)[index]));
    }
    return CheckPrecisions(node);
  }

  // A frozen variable is stored as the job says. An optional operand is left to the table of a
  // device's kernels, since fusion adds it after precisions are chosen.
  std::string CheckPrecisions(const Node& node) const {
    const auto is_bf16 = [&](ValueId value) { return graph_.type(value).dtype == DType::kBF16; };
    if (node.Is(ops::kVariable) ||
        (std::ranges::none_of(node.inputs, is_bf16) && std::ranges::none_of(node.outputs, is_bf16)))
      return {};
    const OpDefinition& definition = DefinitionOf(node);
    const OptionalOperands optional = OptionalOperandsOf(node.op);
    // The last inputs of an op that works in place are its outputs.
    const bool in_place = definition.storage == OpDefinition::Storage::kInPlace;
    const size_t inputs = node.inputs.size() - (in_place ? node.outputs.size() : 0);
    const auto allows = [&](Precision precision, ValueId value) {
      if (precision == Precision::kSame) return is_bf16(value) == is_bf16(node.outputs[0]);
      return precision != Precision::kF32 || !is_bf16(value);
    };
    bool allowed = true;
    for (size_t index = 0; index < inputs; ++index) {
      allowed &= optional.inputs.Has(index) ||
                 allows(definition.precisions.OfInput(index), node.inputs[index]);
    }
    for (size_t index = 0; index < node.outputs.size(); ++index) {
      allowed &= optional.outputs.Has(index) ||
                 allows(definition.precisions.OfOutput(index), node.outputs[index]);
    }
    return allowed ? ""
                   : absl::StrCat("has no kernel from ", TypesOf(node.inputs), " to ",
                                  TypesOf(node.outputs));
  }

  std::string CheckSignature(const Node& node) {
    const OpDefinition& definition = DefinitionOf(node);
    if (!HasLayouts(node) || !definition.sharding ||
        (definition.is_fused != nullptr && definition.is_fused(node.op)))
      return {};
    // Zeros are sound even as the terms of a sum, which no other constant is.
    if (node.Is(ops::kConstant) && node.op.As<ops::Constant>().value == 0) return {};
    // Making the rule is most of the cost, and operands that are all broadcast need none.
    std::optional<ShardingRule> rule;
    OperandShapes operands;
    for (int axis = 0; axis < node.placement->axes(); ++axis) {
      entries_.clear();
      for (const auto* values : {&node.inputs, &node.outputs}) {
        for (const ValueId value : *values) {
          const Value& operand = graph_.values[value];
          if (operand.layout.sbp.empty()) return "reads a value with no layout";
          // Every layout of nothing is sound.
          if (ElementCount(operand.type.shape) == 0) return {};
          entries_.push_back(operand.layout.sbp[axis]);
        }
      }
      if (std::ranges::all_of(entries_, &Sbp::is_broadcast)) continue;
      if (!rule) {
        rule = definition.sharding(graph_, node);
        operands = graph_.ShapesOf(node);
      }
      const auto cuts = [&](const Factor& factor) { return Cuts(factor, operands, entries_); };
      const auto passes = [&](const std::vector<int>& inputs) {
        return PassesTerms(inputs, operands.inputs, entries_);
      };
      if (std::ranges::any_of(rule->factors, cuts) || std::ranges::any_of(rule->linear_in, passes))
        continue;
      return absl::StrCat("cannot run with its operands as ", troupe::ToString(entries_), " along ",
                          node.placement->AxisName(axis));
    }
    return {};
  }

  // Whether a value of a block is the same as one outside it, or as a row of that.
  bool Matches(const Value& inside, ValueId outside, bool is_row) const {
    TensorType type = graph_.type(outside);
    Sbps sbp = graph_.layout(outside).sbp;
    if (is_row) {
      if (type.shape.empty()) return false;
      type.shape.erase(type.shape.begin());
      std::ranges::transform(sbp, sbp.begin(), OfRow);
    }
    return inside.type == type && (inside.layout.sbp.empty() || inside.layout.sbp == sbp);
  }

  std::string CheckLoop(const Node& node) const {
    const Loop& loop = *node.loop;
    for (const Graph* block : {&loop.condition, &loop.body}) {
      if (const std::string flaw = Verifier(*block).Run(); !flaw.empty())
        return absl::StrCat("has a block in which ", flaw);
      for (const Node& source : block->nodes) {
        if (!source.Is(ops::kParameter)) continue;
        const int index = ParameterIndex(source);
        if (index >= node.inputs.size() ||
            !Matches(block->values[source.outputs[0]], node.inputs[index], IsStacked(source))) {
          return absl::StrCat("has a parameter that differs from its input ", index);
        }
      }
    }
    for (int state = 0; state < loop.states; ++state) {
      if (!Matches(loop.body.values[loop.body.outputs[state].value], node.outputs[state], false)) {
        return absl::StrCat("has a body that changes the type or the layout of state ", state);
      }
    }
    if (loop.reverse) return {};
    const std::vector<NamedValue>& more = loop.condition.outputs;
    const bool decides = more.size() == 1 &&
                         loop.condition.type(more[0].value).dtype == DType::kBool &&
                         ElementCount(loop.condition.shape(more[0].value)) == 1;
    return decides ? "" : "has a condition that is not one BOOL element";
  }

  const Graph& graph_;
  VerifiedNodes* verified_;
  std::vector<Defined> defined_;
  // Of a node's operands along one mesh axis. It is kept for its memory.
  Sbps entries_;
};

}  // namespace

absl::Status Verify(const Graph& graph, std::string_view pass, VerifiedNodes* verified) {
  const std::string flaw = Verifier(graph, verified).Run();
  if (flaw.empty()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("compiler bug after ", pass, ": ", flaw));
}

}  // namespace troupe
