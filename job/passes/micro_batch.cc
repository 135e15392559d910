// The graph comes with the shapes of a whole step, and leaves with each node running either once
// for each micro-batch or once a step. Time is treated as one more mesh axis, whose ranks are the
// micro-batches. So each value gets an SBP along time:
//
//   S(k)  each micro-batch has its own rows of axis k, as activations do
//   P     each micro-batch has a term of a sum, as the loss and the weights' gradients do
//   B     all have the same, as variables do
//
// Unlike ranks, micro-batches cannot communicate, because the later ones have not run yet. A sum
// over them is known only at the end of the step, so no node of a micro-batch may need it. The
// exception is a sum over the inputs alone, such as the count of labels that divides the loss. That
// needs no variable, so a copy of its nodes computes it for the whole step beforehand.
// A job can allow the same for a value that does need variables, at the cost of a second forward
// pass. That is how a loss that mixes samples gets the embeddings of the whole batch.
//
// A first walk decides each node's timing, and a second rewrites the nodes.

#include "job/passes/micro_batch.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "job/kinds/elementwise.h"
#include "job/kinds/images.h"
#include "job/kinds/movement.h"
#include "job/kinds/step.h"
#include "job/ops/builder.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/passes/time_split.h"

namespace troupe {
namespace {

class MicroBatcher {
 public:
  MicroBatcher(Graph& graph, int64_t count, bool two_pass)
      : graph_(graph),
        count_(count),
        two_pass_(two_pass),
        splitter_(count, 1, absl::StrCat("run in ", count, " micro-batches")),
        from_variables_(DependsOn(graph, ops::kVariable)),
        facts_(graph.values.size()),
        wanted_whole_(graph.values.size()) {}

  absl::Status Run() {
    std::vector<Timing> timings;
    for (const Node& node : graph_.nodes) {
      TROUPE_ASSIGN_OR_RETURN(Timing timing, Classify(node));
      timings.push_back(Adopt(node, std::move(timing)));
    }
    graph_.ForEachResult([&](ValueId value) { facts_[value].wanted_total = true; });
    MarkAncestors(graph_, wanted_whole_);
    TROUPE_RETURN_IF_ERROR(CheckFirstPass());

    // Facts point at the old nodes, so those must stay.
    std::deque<Node> nodes = std::exchange(graph_.nodes, {});
    for (size_t index = 0; index < nodes.size(); ++index)
      Rewrite(std::move(nodes[index]), timings[index]);
    graph_.ForEachResult([&](ValueId& value) { value = ForStep(value); });
    graph_.micro_batches = count_;
    return absl::OkStatus();
  }

 private:
  struct Facts {
    bool per_micro_batch = false;
    // B for a value of the step, and also for one that each micro-batch has whole: a loop's
    // counter, or batch norm's statistics.
    Sbp time;
    // For a value that is known only after the last micro-batch: the node that is to blame if a
    // micro-batch needs it.
    const Node* late = nullptr;
    bool wanted_total = false;
    ValueId total = kNoValue;  // Accumulated, collected or kept.
    ValueId whole = kNoValue;  // Computed for the whole step at once.
  };
  // The SBP along time of a node's operands. It has none for a node that runs once a step.
  using Timing = TimeSplitter::SplitLoop;

  // Decides whether a node runs for each micro-batch, and if so with which signature.
  absl::StatusOr<Timing> Classify(const Node& node) {
    if (node.Is(ops::kInput)) {
      const int64_t batch = graph_.shape(node.outputs[0])[0];
      if (batch % count_ == 0) return Timing{{Sbp::Split(0)}};
      return splitter_.Refuse(graph_, node,
                              absl::StrCat("its batch of ", batch, " does not divide evenly"));
    }
    if (PassesTerms(node)) return Timing{TimeSignature(node.inputs.size() + 1, Sbp::Partial())};

    Sbps current;
    const Node* late = nullptr;
    bool repeats = false;
    for (const ValueId input : node.inputs) {
      const Facts& facts = facts_[input];
      current.push_back(facts.time.is_split() ? facts.time : Sbp::Broadcast());
      if (facts.late != nullptr) late = facts.late;
      repeats |= facts.per_micro_batch;
    }
    // A backward node needs a total only if the loss is not linear in it, as in sqrt(mean(x)). The
    // first such node was made for the op that is to blame, so the refusal should name it.
    if (late != nullptr && late->role == Role::kForward && node.role == Role::kBackward)
      late = &node;

    // A gradient is split as its tensor is, even where no input says so, as for the gradient of a
    // sum, which only expands a scalar.
    const Sbp hint = node.gradient_of == kNoValue ? Sbp() : facts_[node.gradient_of].time;
    const bool has_split_input = std::ranges::any_of(current, &Sbp::is_split);
    if (!has_split_input && !hint.is_split() && (late != nullptr || !repeats))
      return OncePerStep(node, late);
    if (late != nullptr) {
      TROUPE_RETURN_IF_ERROR(
          node.role == Role::kForward
              ? AllowFirstPass(node, absl::StrCat("it needs '", graph_.origins[late->origin].name,
                                                  "', which depends on the whole batch"))
              : AllowFirstPass(
                    *late,
                    "the loss must be linear in its sums over the batch, and this op is not"));
      for (const ValueId input : node.inputs) {
        if (facts_[input].late != nullptr) wanted_whole_[input] = true;
      }
    }
    if (node.loop) return splitter_.Split(graph_, node, current);
    std::optional<TimeSignature> signature =
        splitter_.Match(graph_, node, current, has_split_input ? Sbp() : hint);
    if (!signature) signature = splitter_.Match(graph_, node, current);
    if (!signature) {
      TROUPE_RETURN_IF_ERROR(AllowFirstPass(node, "it mixes the samples of the batch"));
      for (const ValueId input : node.inputs) wanted_whole_[input] = true;
      return Timing{};
    }
    // Batch norm's statistics are each micro-batch's own, and not terms of a sum.
    if (node.Is(ops::kBatchNorm))
      std::ranges::replace(*signature, Sbp::Partial(), Sbp::Broadcast());
    return Timing{*std::move(signature)};
  }

  // Refuses the node unless the job allows a first pass over the whole batch.
  absl::Status AllowFirstPass(const Node& node, std::string_view why) {
    if (!two_pass_) return splitter_.Refuse(graph_, node, why);
    if (first_pass_for_ == nullptr) first_pass_for_ = &node;
    return absl::OkStatus();
  }

  absl::Status CheckFirstPass() {
    if (first_pass_for_ == nullptr) return absl::OkStatus();
    bool reads_variables = false;
    for (const Node& node : graph_.nodes) {
      if (!AnyMarked(node.outputs, wanted_whole_)) continue;
      reads_variables |=
          from_variables_[node.outputs[0]] && facts_[node.outputs[0]].per_micro_batch;
      if (!node.Is(ops::kBatchNorm)) continue;
      return splitter_.Refuse(
          graph_, *first_pass_for_,
          absl::StrCat("it needs the whole batch, and the statistics of batch norm '",
                       graph_.origins[node.origin].name, "' span one micro-batch"));
    }
    if (reads_variables) {
      graph_.notices.push_back(absl::StrCat(
          "'", graph_.origins[first_pass_for_->origin].name,
          "' needs the whole batch, so each step runs a forward pass before its micro-batches"));
    }
    return absl::OkStatus();
  }

  Timing OncePerStep(const Node& node, const Node* late) {
    for (const ValueId input : node.inputs) facts_[input].wanted_total = true;
    for (const ValueId output : node.outputs) facts_[output].late = late;
    return {};
  }

  // Terms of a sum over time are added or viewed before they accumulate, which saves accumulators.
  // But a term from another chunk of the pipeline would be held for each micro-batch in flight.
  bool PassesTerms(const Node& node) const {
    return (node.Is(ops::kAdd, ops::kReshape)) &&
           std::ranges::all_of(node.inputs, [&](ValueId input) {
             return facts_[input].time.is_partial() &&
                    graph_.layout(input).placement == node.placement &&
                    graph_.origins[facts_[input].late->origin].chunk ==
                        graph_.origins[node.origin].chunk;
           });
  }

  // Records what a node's timing means for its outputs. A sum over the inputs alone becomes a node
  // of the step instead, which reads whole copies of its inputs.
  Timing Adopt(const Node& node, Timing timing) {
    if (timing.signature.empty() || DefinitionOf(node).storage == OpDefinition::Storage::kInPlace)
      return timing;
    const auto outputs = std::span(timing.signature).subspan(node.inputs.size());
    if (std::ranges::any_of(outputs, &Sbp::is_partial) && !from_variables_[node.outputs[0]] &&
        (node.role == Role::kForward || node.recompute)) {
      for (const ValueId input : node.inputs) wanted_whole_[input] = true;
      return {};
    }
    for (size_t index = 0; index < outputs.size(); ++index) {
      facts_[node.outputs[index]] = {true, outputs[index],
                                     outputs[index].is_partial() ? &node : nullptr};
    }
    return timing;
  }

  // What a node that runs once a step reads in place of `value`.
  ValueId ForStep(ValueId value) const {
    const Facts& facts = facts_[value];
    if (!facts.per_micro_batch) return value;
    return facts.whole != kNoValue ? facts.whole : facts.total;
  }

  void Rewrite(Node node, const Timing& timing) {
    const TimeSignature& signature = timing.signature;
    if (signature.empty()) {
      for (ValueId& input : node.inputs) input = ForStep(input);
      graph_.nodes.push_back(std::move(node));
      return;
    }
    if (AnyMarked(node.outputs, wanted_whole_)) AppendWhole(node);
    Builder builder(graph_, node, node.role);
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      ValueId& input = node.inputs[index];
      if (signature[index] == facts_[input].time) continue;
      input = facts_[input].time.is_partial() ? facts_[input].whole : input;
      if (signature[index].is_broadcast()) continue;
      input = splitter_.Adapt(builder, input, signature[index]);
      builder.last_node().per_micro_batch = true;
      graph_.values[input].per_micro_batch = true;
    }
    splitter_.Locate(node, signature[node.inputs.size()]);
    node.loop = timing.loop;
    node.per_micro_batch = true;
    const ValueIds outputs = node.outputs;
    for (const ValueId output : outputs) {
      if (facts_[output].per_micro_batch) Shrink(output, facts_[output].time);
    }
    Resize(graph_, node);
    graph_.nodes.push_back(std::move(node));
    for (const ValueId output : outputs) {
      const Facts& facts = facts_[output];
      if (facts.per_micro_batch && facts.wanted_total && facts.whole == kNoValue)
        AppendTotal(builder, output);
    }
  }

  void Shrink(ValueId value, const Sbp& time) {
    graph_.values[value].per_micro_batch = true;
    splitter_.Shrink(graph_.values[value], time);
  }

  // A copy of the node that runs once, on the whole step's batch.
  void AppendWhole(Node node) {
    for (ValueId& input : node.inputs) input = ForStep(input);
    for (ValueId& output : node.outputs) {
      facts_[output].whole = graph_.AddValue(graph_.values[output]);
      output = facts_[output].whole;
    }
    graph_.nodes.push_back(std::move(node));
  }

  // Makes the step's value from those of its micro-batches.
  void AppendTotal(Builder& builder, ValueId value) {
    Facts& facts = facts_[value];
    facts.total =
        facts.time.is_split()
            ? builder.Emit(ops::kCollectMicroBatches({facts.time.axis, count_}), {value})
            : builder.Emit(facts.time.is_partial() ? ops::kAccumulate : ops::kKeep, {value});
    builder.last_node().per_micro_batch = true;
    graph_.values[facts.total].name = graph_.values[value].name;
  }

  Graph& graph_;
  const int64_t count_;
  const bool two_pass_;
  const Node* first_pass_for_ = nullptr;  // The first node that needs one.
  const TimeSplitter splitter_;
  const std::vector<bool> from_variables_;
  std::vector<Facts> facts_;
  std::vector<bool> wanted_whole_;
};

}  // namespace

absl::StatusOr<bool> SplitIntoMicroBatches(Graph& graph, int64_t micro_batches, bool two_pass) {
  if (micro_batches <= 1) return false;
  TROUPE_RETURN_IF_ERROR(MicroBatcher(graph, micro_batches, two_pass).Run());
  return true;
}

}  // namespace troupe
