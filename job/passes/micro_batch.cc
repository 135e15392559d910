#include "job/passes/micro_batch.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "job/graph/op_definition.h"
#include "job/ops/builder.h"

namespace troupe {
namespace {

class MicroBatcher {
 public:
  MicroBatcher(Graph& graph, int64_t count)
      : graph_(graph),
        count_(count),
        from_variables_(DependsOn(graph, "variable")),
        facts_(graph.values.size()),
        wanted_whole_(graph.values.size()) {}

  absl::Status Run() {
    for (const Node& node : graph_.nodes) {
      TROUPE_ASSIGN_OR_RETURN(signatures_.emplace_back(), Classify(node));
    }
    graph_.ForEachResult([&](ValueId value) { facts_[value].wanted_total = true; });
    MarkAncestors(graph_, wanted_whole_);

    std::vector<Node> nodes = std::exchange(graph_.nodes, {});
    for (size_t index = 0; index < nodes.size(); ++index) {
      Rewrite(std::move(nodes[index]), signatures_[index]);
    }
    graph_.ForEachResult([&](ValueId& value) { value = ForStep(value); });
    graph_.micro_batches = count_;
    return absl::OkStatus();
  }

 private:
  struct Facts {
    Sbp time;
    // For a value that is known only after the last micro-batch: the node that is to blame if a
    // micro-batch needs it.
    const Node* late = nullptr;
    bool wanted_total = false;
    ValueId total = kNoValue;  // Accumulated or collected.
    ValueId whole = kNoValue;  // Computed for the whole step at once.
  };
  // The time SBP of a node's operands, or nothing for a node that runs once a step.
  using TimeSignature = std::vector<Sbp>;

  template <typename... Parts>
  absl::Status Refuse(const Node& node, const Parts&... parts) const {
    return Refusal(graph_.origins[node.origin].description, ": cannot run in ", count_,
                   " micro-batches: ", parts...);
  }

  absl::StatusOr<TimeSignature> Classify(const Node& node) {
    if (node.Is("input")) {
      const int64_t batch = graph_.shape(node.outputs[0])[0];
      if (batch % count_ != 0)
        return Refuse(node, "its batch of ", batch, " does not divide evenly");
      return Adopt(node, {Sbp::Split(0)});
    }
    if (PassesTerms(node))
      return Adopt(node, TimeSignature(node.inputs.size() + 1, Sbp::Partial()));

    std::vector<Sbp> current;
    const Node* late = nullptr;
    for (const ValueId input : node.inputs) {
      Facts& facts = facts_[input];
      facts.wanted_total |= facts.time.is_partial();
      current.push_back(facts.time.is_split() ? facts.time : Sbp::Broadcast());
      if (facts.late != nullptr) late = facts.late;
    }
    // The gradient's first step that needs a total is the op that is not linear.
    if (late != nullptr && late->role == Role::kForward && node.role == Role::kBackward)
      late = &node;

    const Sbp hint = node.gradient_of == kNoValue ? Sbp() : facts_[node.gradient_of].time;
    const bool has_split_input = std::ranges::any_of(current, &Sbp::is_split);
    if (!has_split_input && !hint.is_split()) {
      for (const ValueId output : node.outputs) facts_[output].late = late;
      return TimeSignature();
    }
    if (late != nullptr && node.role == Role::kForward) {
      return Refuse(node, "it needs '", graph_.origins[late->origin].name,
                    "', which depends on the whole batch");
    }
    if (late != nullptr) {
      return Refuse(*late,
                    "the loss must be linear in its sums over the batch, and this op is not");
    }
    std::optional<TimeSignature> signature = Match(node, current, has_split_input ? Sbp() : hint);
    if (signature) return Adopt(node, *std::move(signature));
    if (has_split_input) return Refuse(node, "it mixes the samples of the batch");
    return TimeSignature();
  }

  // Terms of a sum over time are added or viewed before they accumulate, which saves accumulators.
  bool PassesTerms(const Node& node) const {
    return (node.Is("add") || node.Is("reshape")) &&
           std::ranges::all_of(node.inputs, [&](ValueId input) {
             return facts_[input].time.is_partial() &&
                    graph_.layout(input).placement == node.placement;
           });
  }

  // A micro-batch cannot see the others, so split inputs must be taken just as they are.
  std::optional<TimeSignature> Match(const Node& node, const std::vector<Sbp>& current,
                                     const Sbp& output) const {
    const ShardingRule rule = node.op->sharding(graph_, node);
    for (Signature& signature : LegalSignatures(rule, graph_.ShapesOf(node), current, count_)) {
      if (signature.factor == Factor::kAbsent || rule.factors[signature.factor].reduces_twice ||
          signature.blocks % count_ != 0) {
        continue;
      }
      for (Sbp& entry : signature.operands) entry.unit = 1;
      bool matches = !output.is_split() || signature.operands[current.size()] == output;
      for (size_t input = 0; input < current.size(); ++input) {
        matches &= !current[input].is_split() || current[input] == signature.operands[input];
      }
      if (matches) return std::move(signature.operands);
    }
    return std::nullopt;
  }

  TimeSignature Adopt(const Node& node, TimeSignature signature) {
    if (signature[node.inputs.size()].is_partial() && !from_variables_[node.outputs[0]] &&
        node.role == Role::kForward) {
      for (const ValueId input : node.inputs) wanted_whole_[input] = true;
      return {};
    }
    for (size_t output = 0; output < node.outputs.size(); ++output) {
      Facts& facts = facts_[node.outputs[output]];
      facts.time = signature[node.inputs.size() + output];
      if (facts.time.is_partial()) facts.late = &node;
    }
    return signature;
  }

  ValueId ForStep(ValueId value) const {
    return facts_[value].time.is_broadcast() ? value : facts_[value].total;
  }

  void Rewrite(Node node, const TimeSignature& signature) {
    if (signature.empty()) {
      for (ValueId& input : node.inputs) {
        input = facts_[input].time.is_split() ? facts_[input].whole : ForStep(input);
      }
      graph_.nodes.push_back(std::move(node));
      return;
    }
    if (AnyMarked(node.outputs, wanted_whole_)) AppendWhole(node);
    Builder builder(graph_, node, node.role);
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      ValueId& input = node.inputs[index];
      if (!signature[index].is_split() || facts_[input].time.is_split()) continue;
      input = builder.Map("take_micro_batch", {input}, {{"axis", int64_t{signature[index].axis}}});
      builder.last_node().per_micro_batch = true;
      Shrink(input, signature[index]);
    }
    const Sbp first = signature[node.inputs.size()];
    if (node.attributes.Has("key") && first.is_split()) {
      node.attributes.Set("micro_batches", count_).Set("micro_batch_axis", int64_t{first.axis});
    }
    node.per_micro_batch = true;
    const std::vector<ValueId> outputs = node.outputs;
    graph_.nodes.push_back(std::move(node));
    for (const ValueId output : outputs) {
      if (facts_[output].wanted_total) AppendTotal(builder, output);
      Shrink(output, facts_[output].time);
    }
  }

  void Shrink(ValueId value, const Sbp& time) {
    graph_.values[value].per_micro_batch = true;
    if (time.is_split()) graph_.values[value].type.shape[time.axis] /= count_;
  }

  void AppendWhole(Node node) {
    for (ValueId& input : node.inputs) {
      if (facts_[input].time.is_split()) input = facts_[input].whole;
    }
    for (ValueId& output : node.outputs) {
      facts_[output].whole = graph_.AddValue(graph_.values[output]);
      output = facts_[output].whole;
    }
    graph_.nodes.push_back(std::move(node));
  }

  void AppendTotal(Builder& builder, ValueId value) {
    Facts& facts = facts_[value];
    facts.total = facts.time.is_partial() ? builder.Map("accumulate", {value})
                                          : builder.Map("collect_micro_batches", {value},
                                                        {{"axis", int64_t{facts.time.axis}}});
    builder.last_node().per_micro_batch = true;
    graph_.values[facts.total].name = graph_.values[value].name;
  }

  Graph& graph_;
  const int64_t count_;
  const std::vector<bool> from_variables_;
  std::vector<Facts> facts_;
  std::vector<bool> wanted_whole_;
  std::vector<TimeSignature> signatures_;
};

}  // namespace

absl::Status SplitIntoMicroBatches(Graph& graph, int64_t micro_batches) {
  return micro_batches <= 1 ? absl::OkStatus() : MicroBatcher(graph, micro_batches).Run();
}

}  // namespace troupe
