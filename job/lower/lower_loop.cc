#include "job/lower/lower_loop.h"

#include <algorithm>
#include <utility>

#include "job/graph/loop.h"
#include "job/kinds/step.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Instructions = google::protobuf::RepeatedPtrField<proto::Instruction>;

class LoopLowering {
 public:
  LoopLowering(Emitter& emitter, const std::vector<Shard>& inputs,
               const std::vector<Shard>& outputs, const BlockLowering& lower_block)
      : outer_(emitter),
        loop_(*emitter.node().loop),
        inputs_(inputs),
        outputs_(outputs),
        lower_block_(lower_block) {}

  void Run() {
    // The outputs hold the states from the start.
    for (int state = 0; state < loop_.states; ++state)
      outer_.AddCopy(inputs_[state], outputs_[state]);
    const int first_of_frame = outer_.plan().buffer_size();
    proto::LoopCall call;
    call.set_reverse(loop_.reverse);
    call.set_max_iterations(loop_.max_iterations);
    call.set_runaway(absl::StrCat(outer_.graph().origins[outer_.node().origin].description,
                                  ": its condition still holds after max_iterations, which is ",
                                  loop_.max_iterations));
    (loop_.reverse ? inputs_.back() : outputs_[loop_.states]).WriteTo(*call.mutable_iterations());
    if (!loop_.reverse) LowerCondition(call);
    LowerBody(call);

    std::vector<Shard> written = outputs_;
    const Part* any = outer_.PartOf({}, {});  // Only the buffers matter.
    for (int buffer = first_of_frame; buffer < outer_.plan().buffer_size(); ++buffer)
      written.push_back({buffer, 0, any});
    *outer_.Add(std::span(inputs_).subspan(loop_.states), written).mutable_loop() = std::move(call);
  }

 private:
  static Shard NewLike(Emitter& emitter, ValueId value,
                       proto::PlannedBuffer::Space space = proto::PlannedBuffer::TRANSIENT) {
    return emitter.NewShard(emitter.graph().values[value], space);
  }

  static Shard RowOf(const Shard& stack, Shard row) {
    row.buffer = stack.buffer;
    row.offset = stack.offset;
    return row;
  }

  std::map<ValueId, Shard> PlaceParameters(Emitter& emitter) const {
    std::map<ValueId, Shard> placed;
    for (const Node& node : emitter.graph().nodes) {
      if (!node.Is(ops::kParameter)) continue;
      const int index = ParameterIndex(node);
      Shard& shard = placed[node.outputs[0]];
      shard = index < loop_.states ? outputs_[index] : inputs_[index];
      if (!IsStacked(node)) continue;
      emitter.Begin(node);
      shard = NewLike(emitter, node.outputs[0]);
      emitter.AddCopy(RowOf(inputs_[index], shard), shard).set_from_stack(true);
    }
    return placed;
  }

  // An op that is a state's only reader, and makes its next value, can work in the state's memory.
  // A key-value cache is then not copied in each iteration.
  void PlaceOverwrites(std::map<ValueId, Shard>& placed) const {
    const Graph& body = loop_.body;
    const std::vector<int> producers = Producers(body);
    std::vector<int> uses = UseCounts(body);
    for (const NamedValue& output : body.outputs) ++uses[output.value];
    for (int state = 0; state < loop_.states; ++state) {
      const Node& node = body.nodes[producers[body.outputs[state].value]];
      if (DefinitionOf(node).storage != OpDefinition::Storage::kMayOverwrite ||
          uses[node.inputs[0]] != 1)
        continue;
      const Node& source = body.nodes[producers[node.inputs[0]]];
      if (source.Is(ops::kParameter) && ParameterIndex(source) == state)
        placed[node.outputs[0]] = outputs_[state];
    }
  }

  void Finish(Emitter& emitter, Instructions& instructions) const {
    for (Task& task : emitter.tasks()) {
      if (task.instruction.has_collective()) outer_.plan().set_loops_communicate(true);
      *instructions.Add() = std::move(task.instruction);
    }
  }

  void LowerCondition(proto::LoopCall& call) const {
    Emitter emitter = outer_.ForBlock(loop_.condition, 0);
    const Shard more = lower_block_(emitter, PlaceParameters(emitter))[0];
    const Shard on_host =
        NewLike(emitter, loop_.condition.outputs[0].value, proto::PlannedBuffer::HOST);
    emitter.AddCopy(more, on_host);
    on_host.WriteTo(*call.mutable_more());
    Finish(emitter, *call.mutable_condition());
  }

  void LowerBody(proto::LoopCall& call) const {
    Emitter emitter = outer_.ForBlock(loop_.body, 1);
    std::map<ValueId, Shard> placed = PlaceParameters(emitter);
    PlaceOverwrites(placed);
    std::vector<Shard> results = lower_block_(emitter, placed);
    for (size_t index = loop_.states; index < results.size(); ++index) {
      emitter.AddCopy(results[index], RowOf(outputs_[index + 1], results[index]))
          .set_to_stack(true);
    }
    const auto states = std::span(outputs_).first(loop_.states);
    const auto stays = [&](int state) { return results[state].buffer == states[state].buffer; };
    // A state that becomes another is set aside before any is overwritten.
    for (int state = 0; state < loop_.states; ++state) {
      if (stays(state) || std::ranges::count(states, results[state].buffer, &Shard::buffer) == 0)
        continue;
      const Shard aside = NewLike(emitter, loop_.body.outputs[state].value);
      emitter.AddCopy(std::exchange(results[state], aside), aside);
    }
    for (int state = 0; state < loop_.states; ++state) {
      if (!stays(state)) emitter.AddCopy(results[state], states[state]);
    }
    Finish(emitter, *call.mutable_body());
  }

  Emitter& outer_;
  const Loop& loop_;
  const std::vector<Shard>& inputs_;
  const std::vector<Shard>& outputs_;
  const BlockLowering& lower_block_;
};

}  // namespace

void LowerLoop(Emitter& emitter, const std::vector<Shard>& inputs,
               const std::vector<Shard>& outputs, const BlockLowering& lower_block) {
  LoopLowering(emitter, inputs, outputs, lower_block).Run();
}

}  // namespace troupe
