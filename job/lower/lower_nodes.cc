#include "job/lower/lower_nodes.h"

#include <functional>
#include <optional>
#include <set>
#include <utility>

#include "base/buffer.h"
#include "job/graph/loop.h"
#include "job/kinds/chain.h"
#include "job/kinds/images.h"
#include "job/kinds/step.h"
#include "job/kinds/training.h"
#include "job/layout/reshard.h"
#include "job/lower/lower_attention.h"
#include "job/lower/lower_bucket.h"
#include "job/lower/lower_chunks.h"
#include "job/lower/lower_loop.h"
#include "job/lower/lower_reshard.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Planned = proto::PlannedBuffer;
using Storage = OpDefinition::Storage;

// What `describe` says of each operand, inputs first.
template <typename Describe>
auto OfEach(std::span<const Shard> inputs, std::span<const Shard> outputs, Describe describe) {
  std::vector<decltype(describe(Shard()))> all;
  all.reserve(inputs.size() + outputs.size());
  for (const std::span<const Shard> shards : {inputs, outputs}) {
    for (const Shard& shard : shards) all.push_back(describe(shard));
  }
  return all;
}

class NodeLowering {
 public:
  NodeLowering(Emitter& emitter, const Target& target)
      : graph_(emitter.graph()),
        target_(target),
        plan_(emitter.plan()),
        emitter_(emitter),
        shards_(graph_.values.size()) {}

  std::vector<Shard> RunBlock(const std::map<ValueId, Shard>& placed) {
    for (const auto& [value, shard] : placed) shards_[value] = shard;
    for (const Node& node : graph_.nodes) {
      emitter_.Begin(node);
      Lower(node);
    }
    std::vector<Shard> results;
    results.reserve(graph_.outputs.size());
    for (const NamedValue& output : graph_.outputs) results.push_back(At(output.value));
    return results;
  }

  // A step is BeginStep, AddToStep for each node, and EndStep. Only the first reads graph.nodes.
  void BeginStep(const proto::Job& job) {
    std::set<ValueId> running;
    for (const Node& node : graph_.nodes) {
      if (node.Is(ops::kMovingAverage)) running.insert(node.inputs.back());
      if (node.Is(ops::kOptimizerState)) optimizer_state_.push_back(node.outputs[0]);
    }
    // Variables come first in every plan of a job, so that its plans can share them.
    for (const Variable& variable : graph_.variables) {
      if (Holds(variable.value)) Allocate(variable.value, Planned::STATE, Planned::VARIABLE);
      proto::StoredTensor& stored = Describe(variable.value, *plan_.add_variable());
      stored.mutable_name()->Assign(variable.names.begin(), variable.names.end());
      const proto::Variable& written = job.variable(variable.job_index);
      if (written.has_init()) *stored.mutable_init() = written.init();
      if (variable.trained) stored.set_change(proto::StoredTensor::UPDATED);
      if (running.contains(variable.value)) stored.set_change(proto::StoredTensor::RUNNING);
    }
    LayOutBuckets();
  }

  void AddToStep(const Node& node) {
    emitter_.Begin(node);
    const bool sends = node.Is(ops::kReshard) && Holds(node.inputs[0]);
    if (!sends && !node.placement->Contains(plan_.rank())) return;
    Lower(node);
    if (node.Is(ops::kReshard, ops::kBucket) && !node.per_micro_batch) MarkGatheredVariables(node);
    if (node.gradients.empty()) return;
    for (const ValueId input : node.inputs) MarkAsGradient(input);
  }

  void EndStep() {
    for (const Variable& variable : graph_.variables) MarkAsGradient(variable.gradient);
    for (const NamedValue& output : graph_.outputs) {
      Describe(output.value, *plan_.add_output()).add_name(output.name);
    }
    for (const ValueId state : optimizer_state_) {
      Describe(state, *plan_.add_optimizer_state()).add_name(graph_.values[state].name);
    }
    for (const NamedValue& metric : graph_.metrics) plan_.add_metric(metric.name);
  }

 private:
  bool Holds(ValueId value) const { return graph_.layout(value).placement->Contains(plan_.rank()); }

  const Shard& At(ValueId value) const { return *shards_[value]; }

  // Unless the value already has its place.
  const Shard& Allocate(ValueId value, Planned::Space space = Planned::TRANSIENT,
                        Planned::Use use = Planned::ACTIVATION) {
    if (!shards_[value]) {
      shards_[value] = emitter_.NewShard(graph_.values[value], space);
      plan_.mutable_buffer(At(value).buffer)->set_use(use);
    }
    return At(value);
  }

  void PlaceAt(ValueId value, int buffer, int64_t offset) {
    shards_[value] = {buffer, offset, emitter_.PartOf(graph_.values[value])};
  }

  void MarkGatheredVariables(const Node& node) {
    for (size_t index = 0; index < node.outputs.size(); ++index) {
      const ValueId from = node.inputs[index];
      const ValueId to = node.outputs[index];
      if (Holds(from) && Holds(to) && plan_.buffer(At(from).buffer).use() == Planned::VARIABLE)
        plan_.mutable_buffer(At(to).buffer)->set_use(Planned::VARIABLE);
    }
  }

  void MarkAsGradient(ValueId value) {
    if (value == kNoValue || !shards_[value]) return;
    plan_.mutable_buffer(At(value).buffer)->set_use(Planned::GRADIENT);
  }

  proto::StoredTensor& Describe(ValueId value, proto::StoredTensor& stored) const {
    stored.set_dtype(static_cast<proto::DType>(graph_.type(value).dtype));
    stored.mutable_shape()->Assign(graph_.shape(value).begin(), graph_.shape(value).end());
    if (const std::optional<Shard>& shard = shards_[value]) {
      shard->WriteTo(*stored.mutable_shard());
      stored.set_first_replica(IsFirstReplica(graph_.layout(value), plan_.rank()));
    }
    return stored;
  }

  // The input whose memory this output of the node is, or else the output.
  static ValueId MemoryOf(const Node& node, ValueId output) {
    const OpDefinition& definition = DefinitionOf(node);
    if (definition.storage == Storage::kView) return node.inputs[0];
    const bool overwrites = node.overwrites && output == node.outputs[0];
    return overwrites ? node.inputs[definition.spare_input(node.op).index] : output;
  }

  // Unset for a bucket of ZeRO's.
  std::optional<ReshardStep> AllReduceOf(const Node& bucket) const {
    ReshardStep step = PlanReshard(graph_.shape(bucket.inputs[0]), graph_.layout(bucket.inputs[0]),
                                   graph_.layout(bucket.outputs[0]))[0];
    if (step.kind != ReshardStep::Kind::kAllReduce) return std::nullopt;
    return step;
  }

  // A gradient that nothing else reads is computed straight into its bucket.
  void LayOutBuckets() {
    const std::vector<int> producers = Producers(graph_);
    const std::vector<int> uses = UseCounts(graph_);
    for (const Node& node : graph_.nodes) {
      if (!node.Is(ops::kBucket) || !Holds(node.outputs[0]) || !AllReduceOf(node)) continue;
      const int buffer = emitter_.NewBuffer("gradient bucket", 0, false);
      int64_t bytes = 0;
      for (size_t member = 0; member < node.inputs.size(); ++member) {
        ValueId source = node.inputs[member];
        while (uses[source] == 1) {
          const ValueId memory = MemoryOf(graph_.nodes[producers[source]], source);
          if (memory == source) break;
          source = memory;
        }
        const bool is_kernel = DefinitionOf(graph_.nodes[producers[source]]).is_ordinary();
        if (uses[source] == 1 && is_kernel) PlaceAt(source, buffer, bytes);
        PlaceAt(node.outputs[member], buffer, bytes);
        bytes += RoundUp(At(node.outputs[member]).bytes(), kBufferAlignment);
      }
      plan_.mutable_buffer(buffer)->set_bytes(bytes);
    }
  }

  void Lower(const Node& node) {
    if (node.Is(ops::kVariable, ops::kParameter)) return;
    if (node.chunked > 0) {
      LowerChunked(node);
    } else if (node.loop) {
      LowerWhile(node);
    } else if (node.Is(ops::kKeep)) {
      emitter_.AddCopy(At(node.inputs[0]), Allocate(node.outputs[0]));
    } else if (node.Is(ops::kOptimizerState)) {
      Allocate(node.outputs[0], Planned::STATE, Planned::OPTIMIZER);
    } else if (node.Is(ops::kBF16Copy)) {
      LowerBF16Copy(node);
    } else if (node.Is(ops::kInput)) {
      LowerInput(node);
    } else if (node.Is(ops::kReadSettings)) {
      LowerSettings(node);
    } else if (node.Is(ops::kReshardInto) &&
               graph_.layout(node.inputs[0]) == graph_.layout(node.inputs[1])) {
      shards_[node.outputs[0]] = At(node.inputs[1]);
      emitter_.AddCopy(At(node.inputs[0]), At(node.outputs[0]));
    } else if (node.Is(ops::kReshard, ops::kReshardInto)) {
      const std::optional<Shard> into =
          node.inputs.size() > 1 ? shards_[node.inputs[1]] : std::nullopt;
      if (auto result = LowerReshard(emitter_, shards_[node.inputs[0]], into)) {
        shards_[node.outputs[0]] = *std::move(result);
      }
    } else if (node.Is(ops::kBucket)) {
      LowerBucket(node);
    } else if (node.Is(ops::kOutput)) {
      emitter_.AddCopy(At(node.inputs[0]), Allocate(node.outputs[0], Planned::STATE));
    } else if (node.Is(ops::kReport)) {
      LowerReport(node.inputs[0]);
    } else if (DefinitionOf(node).storage == Storage::kView) {
      PlaceAt(node.outputs[0], At(node.inputs[0]).buffer, At(node.inputs[0]).offset);
    } else {
      LowerKernel(node);
    }
  }

  void LowerBF16Copy(const Node& node) {
    emitter_.AddKernel(ConvertingChain(), {&At(node.inputs[0]), 1},
                       {&Allocate(node.outputs[0]), 1});
    *plan_.add_prologue() = std::move(emitter_.tasks().back().instruction);
    emitter_.tasks().pop_back();
  }

  void LowerInput(const Node& node) {
    const ValueId value = node.outputs[0];
    const Shard& shard = Allocate(value);
    const bool uploads = target_.device != DeviceKind::kCpu;
    const Shard loaded = uploads ? emitter_.NewShard(graph_.values[value], Planned::HOST) : shard;
    proto::Load& load = *emitter_.Add({}, {&loaded, 1}, proto::Actor::LOADER).mutable_load();
    load.set_input(node.op.As<ops::Source>().index);
    load.set_rows_per_micro_batch(node.per_micro_batch ? graph_.shape(value)[0] : 0);
    if (uploads) emitter_.AddCopy(loaded, shard, proto::Actor::UPLOAD);
  }

  void LowerSettings(const Node& node) {
    const ValueId value = node.outputs[0];
    const Shard written = emitter_.NewShard(graph_.values[value], Planned::HOST);
    // The host writes the next step's while the device may still be copying this step's.
    plan_.mutable_buffer(written.buffer)->set_slots(2);
    emitter_.AddKernel(node.op, {}, {&written, 1});
    emitter_.AddCopy(written, Allocate(value));
  }

  void LowerWhile(const Node& node) {
    // The host counts the iterations.
    Allocate(node.outputs[node.loop->states], Planned::HOST);
    const std::vector<Shard> inputs = InputsOf(node);
    std::vector<Shard> outputs;
    outputs.reserve(node.outputs.size());
    for (const ValueId output : node.outputs) outputs.push_back(Allocate(output));
    LowerLoop(emitter_, inputs, outputs,
              [&](Emitter& inner, const std::map<ValueId, Shard>& placed) {
                return NodeLowering(inner, target_).RunBlock(placed);
              });
  }

  std::vector<Shard> InputsOf(const Node& node) const {
    std::vector<Shard> inputs;
    inputs.reserve(node.inputs.size());
    for (const ValueId input : node.inputs) inputs.push_back(At(input));
    return inputs;
  }

  void LowerBucket(const Node& node) {
    const std::optional<ReshardStep> step = AllReduceOf(node);
    if (!step) {
      const std::vector<Shard> outputs = packer_.Lower(InputsOf(node));
      for (size_t member = 0; member < outputs.size(); ++member)
        shards_[node.outputs[member]] = outputs[member];
      return;
    }
    for (size_t member = 0; member < node.inputs.size(); ++member) {
      const Shard& gradient = At(node.inputs[member]);
      const Shard& place = At(node.outputs[member]);
      if (gradient.buffer != place.buffer) emitter_.AddCopy(gradient, place);
    }
    const Shard& last = At(node.outputs.back());
    const Shape flat = {(last.offset + last.bytes()) / SizeOf(last.dtype())};
    const Shard whole{last.buffer, 0, emitter_.PartOf({last.dtype(), flat}, Region::Whole(flat))};
    EmitAllReduce(emitter_, 0, node.placement->GroupOf(plan_.rank(), step->mesh_axes), whole,
                  whole);
  }

  void LowerReport(ValueId summary) {
    const Shard report = emitter_.NewShard(graph_.values[summary], Planned::HOST);
    // The host reads one step's report while the next step runs.
    plan_.mutable_buffer(report.buffer)->set_slots(2);
    emitter_.AddCopy(At(summary), report);
    report.WriteTo(*plan_.mutable_report());
  }

  void LowerKernel(const Node& node) {
    std::vector<Shard> inputs = InputsOf(node);
    std::vector<Shard> outputs;
    if (DefinitionOf(node).storage == Storage::kInPlace) {
      const size_t read_only = inputs.size() - node.outputs.size();
      for (size_t index = 0; index < node.outputs.size(); ++index) {
        shards_[node.outputs[index]] = inputs[read_only + index];
      }
      inputs.resize(read_only);
    }
    outputs.reserve(node.outputs.size());
    for (const ValueId output : node.outputs) outputs.push_back(OperandOf(node, output));
    if (TradesQueries(graph_, node)) {
      LowerTradingQueries(emitter_, inputs, outputs,
                          std::bind_front(&NodeLowering::EmitKernel, this));
    } else {
      EmitKernel(node, node.op, inputs, outputs);
    }
  }

  // An output that already has its place keeps it, and the kernel then copies its spare input.
  const Shard& OperandOf(const Node& node, ValueId value) {
    if (!shards_[value] && node.overwrites) shards_[value] = shards_[MemoryOf(node, value)];
    return Allocate(value);
  }

  void LowerChunked(const Node& node) {
    chunked_.push_back(node);
    if (node.chunked > 1) return;
    LowerInChunks(emitter_, chunked_, std::bind_front(&NodeLowering::OperandOf, this),
                  std::bind_front(&NodeLowering::EmitKernel, this));
    emitter_.ReturnTo(node);
    chunked_.clear();
  }

  void EmitKernel(const Node& node, const Op& op, std::span<const Shard> inputs,
                  std::span<const Shard> outputs) {
    emitter_.ReturnTo(node);
    const OpDefinition& definition = DefinitionOf(op);
    proto::KernelCall& kernel = emitter_.AddKernel(op, inputs, outputs);
    if (definition.flops) {
      kernel.set_flops(definition.flops(
          op, OfEach(inputs, outputs, [](const Shard& shard) { return shard.region().shape; })));
    }
    if (definition.workspace) {
      const std::vector<TensorType> types = OfEach(inputs, outputs, [](const Shard& shard) {
        return TensorType{shard.dtype(), shard.region().shape};
      });
      AddWorkspace(node, definition.workspace(op, types, target_.device), kernel);
    }
    if (definition.accepts) {
      kernel.set_fault(absl::StrCat(graph_.origins[node.origin].description, ": takes ",
                                    definition.accepts(graph_, node)));
    }
  }

  void AddWorkspace(const Node& node, int64_t bytes, proto::KernelCall& kernel) {
    const int64_t shared = WorkspaceBytes(target_.device, target_.threads);
    if (target_.device == DeviceKind::kCpu) bytes += shared;
    if (bytes <= shared) return;
    kernel.set_workspace(emitter_.NewBuffer(absl::StrCat(graph_.NameOf(node), "/workspace"), bytes,
                                            node.per_micro_batch));
    plan_.mutable_buffer(kernel.workspace())->set_use(Planned::WORKSPACE);
  }

  const Graph& graph_;
  const Target& target_;
  proto::Plan& plan_;
  Emitter& emitter_;
  std::vector<std::optional<Shard>> shards_;  // By value. Unset where this rank has none.
  BucketPacker packer_{emitter_};
  ValueIds optimizer_state_;
  std::vector<Node> chunked_;  // The start of a run of nodes that are lowered together.
};

}  // namespace

std::deque<Task> LowerNodes(const Graph& graph, const proto::Job& job, const Target& target,
                            proto::Plan& plan) {
  Emitter emitter(graph, plan);
  NodeLowering lowering(emitter, target);
  lowering.BeginStep(job);
  for (const Node& node : graph.nodes) lowering.AddToStep(node);
  lowering.EndStep();
  return std::move(emitter.tasks());
}

std::deque<Task> LowerNodes(Graph&& graph, const proto::Job& job, const Target& target,
                            proto::Plan& plan) {
  Graph own = std::move(graph);
  Emitter emitter(own, plan);
  NodeLowering lowering(emitter, target);
  lowering.BeginStep(job);
  own.DrainNodes([&](const Node& node) { lowering.AddToStep(node); });
  lowering.EndStep();
  return std::move(emitter.tasks());
}

}  // namespace troupe
