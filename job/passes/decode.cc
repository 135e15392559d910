#include "job/passes/decode.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "job/graph/loop.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/indexing.h"
#include "job/kinds/layers.h"
#include "job/kinds/step.h"
#include "job/ops/builder.h"
#include "job/ops/job_op.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/passes/prune.h"
#include "job/passes/results.h"
#include "job/passes/time_split.h"

namespace troupe {
namespace {

// The loop's states are the position, the tokens, and then the caches.
constexpr int kPosition = 0;
constexpr int kSequence = 1;

TensorType Counter() { return {DType::kI64, {1}}; }

class Decoder {
 public:
  Decoder(Graph& graph, ValueId ids, ValueId logits, const Sampling& sampling)
      : graph_(graph),
        ids_(ids),
        logits_(logits),
        context_(graph.shape(ids)[1]),
        sampling_(sampling),
        from_ids_(DependsOn(graph, ops::kInput)),
        where_{.placement = graph.layout(logits).placement,
               .origin = static_cast<int>(graph.origins.size()),
               .seed = sampling.seed} {
    graph.origins.push_back({"generate", "generate"});
    loop_.body.origins = graph.origins;
    loop_.condition.origins = {graph.origins.back()};
  }

  absl::Status Run() {
    // What does not depend on the tokens stays outside the loop.
    std::deque<Node> model;
    graph_.DrainNodes([&](Node node) {
      (from_ids_[node.outputs[0]] ? model : graph_.nodes).push_back(std::move(node));
    });
    loop_.states = 2 + 2 * static_cast<int>(std::ranges::count_if(
                               model, [](const Node& node) { return node.Is(ops::kAttention); }));
    loop_.max_iterations = context_;
    loop_.body.outputs.resize(loop_.states);
    inputs_.resize(loop_.states);

    position_ = AddState(kPosition, outer_.Constant(Counter(), 0));
    const ValueId tokens = AddState(kSequence, AddInput(kTokens, {DType::kI64, {1, context_ + 1}}));
    following_ = body_.Emit(ops::kAdd, {position_, body_.Constant(Counter(), 1)});
    const ValueId token = Row(tokens, position_, 1);
    inside_[ids_] = {body_.Cast(token, graph_.type(ids_).dtype), Sbp::Split(1)};
    for (const Node& node : model) {
      if (node.Is(ops::kInput)) continue;
      TROUPE_RETURN_IF_ERROR(Annotate(Translate(node), graph_.origins[node.origin].description));
    }
    TROUPE_RETURN_IF_ERROR(AppendToken(tokens));
    AddCondition();

    const ValueId first = outer_.EmitLoop(std::move(loop_), std::move(inputs_));
    graph_.outputs = {{"tokens", first + kSequence}};
    return absl::OkStatus();
  }

 private:
  // One position of a tensor of the model, and the axis that its positions are along.
  struct Position {
    ValueId value = kNoValue;
    Sbp time;
  };

  ValueId Row(ValueId value, ValueId position, int64_t axis) {
    const int64_t size = body_.shape(value)[axis] / context_;
    if (size > 1)
      position =
          body_.Emit(ops::kMul, {position, body_.Constant(Counter(), static_cast<double>(size))});
    return body_.Emit(ops::kDynamicSlice({axis, size}), {value, position});
  }

  ValueId AddInput(DecoderInput input, TensorType type) {
    return outer_.Placed(outer_.Emit(ops::kInput({std::move(type), input})),
                         Layout::Uniform(where_.placement, Sbp::Broadcast()));
  }
  ValueId AddParameter(Builder& block, int64_t index) {
    return block.Emit(ops::kParameter({graph_.type(inputs_[index]), static_cast<int>(index)}));
  }
  ValueId AddState(int state, ValueId first) {
    inputs_[state] = first;
    return AddParameter(body_, state);
  }
  ValueId Capture(Builder& block, ValueId outside) {
    inputs_.push_back(outside);
    return AddParameter(block, std::ssize(inputs_) - 1);
  }

  absl::Status Translate(Node node) {
    if (node.placement != where_.placement)
      return Refusal("generating needs the whole model on one placement");
    if (node.loop) return Refusal("generating cannot follow positions through a loop");
    Sbps current;
    current.reserve(node.inputs.size());
    for (const ValueId input : node.inputs)
      current.push_back(from_ids_[input] ? inside_[input].time : Sbp());
    if (node.Is(ops::kAttention)) return Attend(node, current);
    const std::optional<TimeSignature> signature =
        TimeSplitter(context_, 1, "generate").Match(graph_, node, current);
    if (!signature || !signature->back().is_split()) {
      return Refusal(
          "it mixes positions, which in a model that generates only causal attention may");
    }
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      ValueId& input = node.inputs[index];
      const bool is_outside = !from_ids_[input];
      input = is_outside ? Capture(body_, input) : inside_[input].value;
      if (is_outside && (*signature)[index].is_split()) {
        input = Row(input, position_, (*signature)[index].axis);
      }
    }
    for (size_t index = 0; index < node.outputs.size(); ++index) {
      const Sbp& time = (*signature)[node.inputs.size() + index];
      Value value = graph_.values[node.outputs[index]];
      value.type.shape[time.axis] /= context_;
      const ValueId added = loop_.body.AddValue(std::move(value));
      inside_[std::exchange(node.outputs[index], added)] = {added, time};
    }
    // One position cannot be split, as the sequence is between blocks under tensor parallelism.
    std::ranges::replace(node.required_sbp, (*signature)[node.inputs.size()], Sbp::Broadcast());
    Resize(loop_.body, node);
    loop_.body.nodes.push_back(std::move(node));
    return absl::OkStatus();
  }

  absl::Status Attend(const Node& node, const Sbps& current) {
    constexpr int kTimeAxis = 2;
    const auto& attention = node.op.As<ops::Attention>();
    if (!attention.causal || current != Sbps(3, Sbp::Split(kTimeAxis)) ||
        graph_.shape(node.inputs[0])[kTimeAxis] != context_) {
      return Refusal("generating needs causal attention over the positions, with no other mask");
    }
    ValueIds inputs = {inside_[node.inputs[0]].value};
    for (const ValueId input : std::span(node.inputs).subspan(1)) {
      const ValueId cache = AddState(next_cache_, outer_.Constant(graph_.type(input), 0));
      const ValueId row = inside_[input].value;
      inputs.push_back(body_.Emit(ops::kDynamicUpdate({kTimeAxis, body_.shape(row)[kTimeAxis]}),
                                  {cache, row, position_}));
      loop_.body.outputs[next_cache_++].value = inputs.back();
    }
    if (filled_ == kNoValue) {
      const ValueId positions = body_.Emit(ops::kArange({DType::kI64, context_}));
      filled_ = body_.Reshape(body_.Emit(ops::kLess, {positions, following_}), {1, context_});
    }
    inputs.push_back(filled_);
    if (attention.window_left && *attention.window_left < context_) {
      const ValueId reach = body_.Emit(
          ops::kArange({DType::kI64, context_, static_cast<double>(*attention.window_left) + 1}));
      inputs.back() =
          body_.Emit(ops::kWhere, {filled_, body_.Emit(ops::kLess, {position_, reach}), filled_});
    }
    const ValueId result =
        body_.Emit(ops::kAttention(
                       {.scale = attention.scale, .key_mask = {3}, .soft_cap = attention.soft_cap}),
                   std::move(inputs));
    inside_[node.outputs[0]] = {result, Sbp::Split(kTimeAxis)};
    return absl::OkStatus();
  }

  absl::Status AppendToken(ValueId tokens) {
    const int64_t classes = graph_.shape(logits_).back();
    if (ElementCount(body_.shape(inside_[logits_].value)) != classes) {
      return Refusal("generating needs one row of logits for each position, but they are ",
                     ToString(graph_.shape(logits_)));
    }
    ValueId logits = body_.Reshape(inside_[logits_].value, {1, 1, classes});
    if (sampling_.vocabulary > 0 && sampling_.vocabulary < classes) {
      logits = body_.Slice(logits, 2, 0, sampling_.vocabulary);
    }
    // As a job's op, because that checks the settings.
    proto::Op sample;
    sample.mutable_sample()->set_temperature(sampling_.temperature);
    sample.mutable_sample()->set_top_k(sampling_.top_k);
    TROUPE_ASSIGN_OR_RETURN(const ValueId drawn,
                            FindJobOp(sample.kind_case())->build(body_, {&logits, 1}, sample));
    const ValueId given = Row(tokens, following_, 1);
    const ValueId in_prompt =
        body_.Emit(ops::kLess, {following_, Capture(body_, AddInput(kPromptLength, Counter()))});
    const ValueId token = body_.Emit(ops::kWhere, {in_prompt, given, drawn});
    loop_.body.outputs[kPosition].value = following_;
    loop_.body.outputs[kSequence].value =
        body_.Emit(ops::kDynamicUpdate({.axis = 1, .size = 1}), {tokens, token, following_});
    return absl::OkStatus();
  }

  void AddCondition() {
    Builder condition(loop_.condition, {.placement = where_.placement});
    const ValueId position = AddParameter(condition, kPosition);
    const ValueId following =
        condition.Emit(ops::kAdd, {position, condition.Constant(Counter(), 1)});
    const ValueId length = Capture(condition, AddInput(kLength, Counter()));
    loop_.condition.outputs = {{"more", condition.Emit(ops::kLess, {following, length})}};
  }

  Graph& graph_;
  const ValueId ids_;
  const ValueId logits_;
  const int64_t context_;
  const Sampling& sampling_;
  const std::vector<bool> from_ids_;
  const Builder::Context where_;

  Loop loop_;
  ValueIds inputs_;  // Of the loop's node.
  Builder outer_{graph_, where_};
  Builder body_{loop_.body, where_};
  std::map<ValueId, Position> inside_;
  ValueId position_ = kNoValue;
  ValueId following_ = kNoValue;
  ValueId filled_ = kNoValue;  // Which rows of the caches hold a position.
  int next_cache_ = 2;
};

}  // namespace

absl::Status MakeDecoder(Graph& graph, const Sampling& sampling) {
  if (std::ranges::count_if(graph.nodes, IsCrossEntropy) != 1) {
    return Refusal(
        "generating needs a job with one cross_entropy, whose logits predict the next token");
  }
  const ValueId logits = std::ranges::find_if(graph.nodes, IsCrossEntropy)->inputs[0];
  graph.metrics.clear();
  graph.outputs = {{"logits", logits}};
  Prune(graph);
  const auto is_input = [](const Node& node) { return node.Is(ops::kInput); };
  const auto input = std::ranges::find_if(graph.nodes, is_input);
  if (std::ranges::count_if(graph.nodes, is_input) != 1 ||
      !IsInteger(graph.type(input->outputs[0]).dtype) ||
      graph.shape(input->outputs[0]).size() != 2 || graph.shape(input->outputs[0])[1] < 2) {
    return Refusal(
        "generating needs logits that come from one input, of integer ids as [batch, time]");
  }
  return Decoder(graph, input->outputs[0], logits, sampling).Run();
}

}  // namespace troupe
