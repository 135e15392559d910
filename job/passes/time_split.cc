#include "job/passes/time_split.h"

#include <algorithm>
#include <utility>

#include "job/graph/loop.h"
#include "job/kinds/movement.h"
#include "job/kinds/step.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"

namespace troupe {

absl::Status TimeSplitter::Refuse(const Graph& graph, const Node& node,
                                  std::string_view why) const {
  return Refusal(graph.origins[node.origin].description, ": cannot ", purpose_, ": ", why);
}

std::optional<TimeSignature> TimeSplitter::Match(const Graph& graph, const Node& node,
                                                 const Sbps& current, const Sbp& output) const {
  if (!output.is_split() && std::ranges::all_of(current, &Sbp::is_broadcast)) {
    return TimeSignature(node.inputs.size() + node.outputs.size());
  }
  if (DefinitionOf(node).storage == OpDefinition::Storage::kInPlace) return std::nullopt;
  const ShardingRule rule = DefinitionOf(node).sharding(graph, node);
  for (Signature& signature : LegalSignatures(rule, graph.ShapesOf(node), current, count_)) {
    if (signature.factor != Factor::kAbsent &&
        (rule.factors[signature.factor].reduces_twice || signature.blocks % count_ != 0)) {
      continue;
    }
    for (Sbp& entry : signature.operands) entry.unit = 1;
    bool matches = !output.is_split() || signature.operands[current.size()] == output;
    for (size_t input = 0; input < current.size(); ++input) {
      const Sbp& needed = signature.operands[input];
      const bool adapts = current[input].is_broadcast() &&
                          (needed.is_split() || IsFloat(graph.type(node.inputs[input]).dtype));
      matches &= current[input] == needed || adapts;
    }
    if (matches) return std::move(signature.operands);
  }
  return std::nullopt;
}

ValueId TimeSplitter::Adapt(Builder& builder, ValueId value, const Sbp& needed) const {
  if (needed.is_partial()) {
    return builder.Scale(value, static_cast<double>(span_) / static_cast<double>(count_));
  }
  return builder.Emit(ops::kTakeMicroBatch({needed.axis, count_, span_}), {value});
}

void TimeSplitter::Shrink(Value& value, const Sbp& time) const {
  if (time.is_split()) value.type.shape[time.axis] = value.type.shape[time.axis] / count_ * span_;
}

void TimeSplitter::Locate(Node& node, const Sbp& output) const {
  const auto random_of = DefinitionOf(node).random;
  if (random_of == nullptr || !output.is_split()) return;
  ops::Random& random = random_of(node.op);
  random.micro_batches = count_;
  random.micro_batch_axis = output.axis;
  random.span = span_;
}

// Returns the time SBP of the block's outputs, of which the first `states` follow the loop's inputs
// where they can.
absl::StatusOr<Sbps> TimeSplitter::SplitBlock(Graph& block, const Sbps& inputs, int states) const {
  const size_t original_values = block.values.size();
  Sbps times(original_values);
  const auto adapt = [&](const Node& at, ValueId& value, const Sbp& needed) {
    if (!times[value].is_broadcast() || needed.is_broadcast()) return;
    Builder builder(block, at, at.role);
    value = Adapt(builder, value, needed);
    times.push_back(needed);
  };
  for (Node& node : std::exchange(block.nodes, {})) {
    Sbps current;
    current.reserve(node.inputs.size());
    for (const ValueId input : node.inputs) current.push_back(times[input]);
    std::optional<TimeSignature> signature;
    if (node.Is(ops::kParameter)) {
      const Sbp& outside = inputs[ParameterIndex(node)];
      signature = TimeSignature{IsStacked(node) ? OfRow(outside) : outside};
    } else if (node.loop) {
      TROUPE_ASSIGN_OR_RETURN(SplitLoop split, Split(block, node, current));
      signature = std::move(split.signature);
      node.loop = std::move(split.loop);
    } else {
      signature = Match(block, node, current);
    }
    if (!signature)
      return Refuse(block, node,
                    "it mixes the samples of the batch, or is not linear in a sum over them");
    for (size_t input = 0; input < current.size(); ++input)
      adapt(node, node.inputs[input], (*signature)[input]);
    for (size_t output = 0; output < node.outputs.size(); ++output) {
      times[node.outputs[output]] = (*signature)[current.size() + output];
    }
    Locate(node, (*signature)[current.size()]);
    block.nodes.push_back(std::move(node));
  }
  Sbps results;
  for (NamedValue& output : block.outputs) {
    if (results.size() < states)
      adapt(Node(block.nodes.back()), output.value, inputs[results.size()]);
    results.push_back(times[output.value]);
  }
  // The values that Adapt added already have a micro-batch's shape.
  for (size_t value = 0; value < original_values; ++value) {
    Shrink(block.values[value], times[value]);
  }
  for (Node& node : block.nodes) Resize(block, node);
  return results;
}

absl::StatusOr<TimeSplitter::SplitLoop> TimeSplitter::Split(const Graph& graph, const Node& node,
                                                            Sbps current) const {
  Loop loop;
  Sbps results;
  // A state that starts as B takes what the body makes of it, which may in turn change others.
  for (bool changed = true; changed;) {
    loop = *node.loop;
    TROUPE_ASSIGN_OR_RETURN(results, SplitBlock(loop.body, current, loop.states));
    changed = false;
    for (int state = 0; state < loop.states; ++state) {
      if (results[state] == current[state]) continue;
      if (!current[state].is_broadcast() ||
          (results[state].is_partial() && !IsFloat(graph.type(node.inputs[state]).dtype))) {
        return Refuse(graph, node, "its state mixes the samples of the batch");
      }
      current[state] = results[state];
      changed = true;
    }
  }
  TROUPE_ASSIGN_OR_RETURN(const Sbps more, SplitBlock(loop.condition, current, 0));
  if (!std::ranges::all_of(more, &Sbp::is_broadcast)) {
    return Refuse(graph, node, "its condition depends on the whole batch");
  }
  std::transform(results.begin() + loop.states, results.end(), results.begin() + loop.states,
                 OfStack);
  results.insert(results.begin() + loop.states, Sbp::Broadcast());
  current.insert(current.end(), results.begin(), results.end());
  return SplitLoop{std::move(current), std::make_shared<const Loop>(std::move(loop))};
}

}  // namespace troupe
