#include "job/schedule/pipeline_model.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "job/kinds/step.h"
#include "job/ops/registry.h"
#include "job/schedule/chunks.h"
#include "job/schedule/phases.h"
#include "job/schedule/weight_gradients.h"

namespace troupe {
namespace {

using Kind = Work::Kind;
constexpr int kNoWork = ModelledPipeline::kNoWork;

class Modeller {
 public:
  Modeller(const Graph& graph, const Hardware& hardware)
      : graph_(graph), hardware_(hardware), stages_(graph), producers_(Producers(graph)) {}

  ModelledPipeline Run(DeviceKind device) && {
    model_.micro_batches = graph_.micro_batches;
    model_.fixed_bytes.resize(stages_.count());
    model_.blocking = device == DeviceKind::kCpu;
    AddWorks();
    AddChunks();
    // One stage has only one order that holds a single micro-batch.
    if (stages_.count() > 1) {
      AddCosts();
      AddSizes();
    }
    return {std::move(model_), std::move(work_of_node_)};
  }

 private:
  // The phase, the stage, a transfer's sender, and whether it is weight gradients.
  using Key = std::tuple<int, int, int, bool>;

  void AddWorks() {
    const std::vector<bool> waits = FindWeightGradients(graph_);
    const int chunks = CountChunks(graph_);
    std::set<std::pair<int, int>> passes;  // The phases and stages that have one.
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      if (node.per_micro_batch && !waits[index])
        passes.emplace(node.phase, stages_.Of(node.placement));
    }
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      int& number = work_of_node_.emplace_back(kNoWork);
      if (node.phase == kProloguePhase || node.role == Role::kUpdate) continue;
      const int stage = stages_.Of(node.placement);
      const bool transfers = IsTransfer(node.phase);
      const int sender = transfers ? stages_.Of(graph_.layout(node.inputs[0]).placement) : stage;
      const int depth = node.phase / 2;
      // Only a chunk's own backward pass has a place for its weight gradients in the model.
      const bool is_weights = waits[index] && depth >= chunks && depth < 2 * chunks &&
                              passes.contains({node.phase, stage}) &&
                              passes.contains({ForwardPhase(2 * chunks - 1 - depth), stage});
      const auto [entry, added] =
          works_.try_emplace({node.phase, stage, sender, is_weights}, model_.works.size());
      if (added) {
        const Kind pass = depth < chunks ? Kind::kForward : Kind::kBackward;
        model_.works.push_back({.kind = transfers    ? Kind::kTransfer
                                        : is_weights ? Kind::kWeights
                                                     : pass,
                                .stage = stage,
                                .sender = sender,
                                .depth = depth,
                                .once = true});
      }
      number = entry->second;
      AddNeeds(node, number);
    }
  }

  void AddNeeds(const Node& node, int number) {
    Work& work = model_.works[number];
    work.once &= !node.per_micro_batch;
    for (const ValueId input : node.inputs) {
      const Work::Need need = {work_of_node_[producers_[input]], 0, !node.per_micro_batch};
      if (need.work != kNoWork && need.work != number && std::ranges::count(work.needs, need) == 0)
        work.needs.push_back(need);
    }
  }

  std::optional<int> Find(int phase, int stage, bool weights) const {
    const auto found = works_.find({phase, stage, stage, weights});
    if (found == works_.end() || model_.works[found->second].once) return std::nullopt;
    return found->second;
  }

  void AddChunks() {
    const int chunks = CountChunks(graph_);
    for (const auto& [key, number] : works_) {
      const Work& work = model_.works[number];
      if (work.kind != Kind::kForward || work.once) continue;
      const int phase = BackwardPhase(work.depth, chunks);
      PipelineModel::Chunk chunk = {number, Find(phase, work.stage, false)};
      if (chunk.backward) chunk.weights = Find(phase, work.stage, true);
      model_.chunks.push_back(chunk);
    }
  }

  Shape ShardShape(ValueId value) const {
    const Layout& layout = graph_.layout(value);
    return ShardOf(graph_.shape(value), layout, layout.placement->ranks()[0]).shape;
  }
  double Bytes(ValueId value) const {
    return static_cast<double>(ElementCount(ShardShape(value)) * SizeOf(graph_.type(value).dtype));
  }

  double SecondsOf(const Node& node) const {
    const OpDefinition& definition = DefinitionOf(node);
    if (definition.storage == OpDefinition::Storage::kView) return 0;
    double bytes = 0;
    std::vector<Shape> shapes;
    for (const auto* values : {&node.inputs, &node.outputs}) {
      for (const ValueId value : *values) {
        bytes += Bytes(value);
        shapes.push_back(ShardShape(value));
      }
    }
    if (node.Is(ops::kReshard, ops::kBucket)) return hardware_.CollectiveSeconds(bytes / 2, 2, 2);
    return hardware_.KernelSeconds(node.op.name(),
                                   definition.flops ? definition.flops(node.op, shapes) : 0, bytes);
  }

  void AddCosts() {
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      if (work_of_node_[index] == kNoWork) continue;
      Work& work = model_.works[work_of_node_[index]];
      if (node.per_micro_batch || work.once) work.seconds += SecondsOf(node);
      // A stage's own collectives share a stream with its transfers, and wait behind them.
      model_.blocking |= node.Is(ops::kReshard) && node.per_micro_batch && !node.background &&
                         work.kind != Kind::kTransfer &&
                         ElementCount(graph_.shape(node.inputs[0])) > 1;
    }
  }

  // Who reads a value's memory: the last node, and whether a backward pass or weight gradients do.
  struct Reading {
    int last = -1;
    bool by_backward = false;
    bool by_weights = false;
  };

  std::vector<Reading> Readings(const ValueIds& owners) const {
    std::vector<Reading> readings(graph_.values.size());
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      if (work_of_node_[index] == kNoWork) continue;
      const Kind kind = model_.works[work_of_node_[index]].kind;
      for (const ValueId input : graph_.nodes[index].inputs) {
        Reading& reading = readings[owners[input]];
        reading = {index, reading.by_backward || kind == Kind::kBackward,
                   reading.by_weights || kind == Kind::kWeights};
      }
    }
    return readings;
  }

  void AddSizes() {
    const ValueIds owners = OwnersOf(graph_);
    const std::vector<Reading> readings = Readings(owners);
    // By node, the change in what lives only within a phase.
    std::vector<double> changes(graph_.nodes.size() + 1);
    const int chunks = CountChunks(graph_);
    std::map<std::pair<int, int>, PipelineModel::Chunk*> by_depth_and_stage;
    for (PipelineModel::Chunk& chunk : model_.chunks) {
      const Work& forward = model_.works[chunk.forward];
      for (const int depth : {forward.depth, 2 * chunks - 1 - forward.depth})
        by_depth_and_stage[{depth, forward.stage}] = &chunk;
    }
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      const int stage = stages_.Of(node.placement);
      if (DefinitionOf(node).storage == OpDefinition::Storage::kInPlace) continue;
      for (const ValueId value : node.outputs) {
        const Reading& reading = readings[value];
        if (owners[value] != value || (node.chunked > 0 && reading.last < index + node.chunked))
          continue;
        if (!graph_.values[value].per_micro_batch) {
          if (node.role != Role::kUpdate || node.Is(ops::kOptimizerState))
            model_.fixed_bytes[stage] += Bytes(value);
          continue;
        }
        if (IsTransfer(node.phase) &&
            work_of_node_[index] != kNoWork) {  // It has two slots at each end.
          model_.fixed_bytes[stage] += 2 * Bytes(value);
          model_.fixed_bytes[model_.works[work_of_node_[index]].sender] += 2 * Bytes(value);
        }
        // What a transfer brings belongs to the pass after it.
        const int depth = (node.phase + 1) / 2;
        const auto chunk = by_depth_and_stage.find({depth, stage});
        const bool known = chunk != by_depth_and_stage.end();
        if (known && depth < chunks && (reading.by_backward || reading.by_weights)) {
          chunk->second->activation_bytes += Bytes(value);
          if (reading.by_weights) chunk->second->weights_input_bytes += Bytes(value);
          continue;
        }
        const bool made_late = model_.works[work_of_node_[index]].kind == Kind::kWeights;
        if (known && reading.by_weights && !made_late)
          chunk->second->gradient_bytes += Bytes(value);
        if (reading.last < index || graph_.nodes[reading.last].phase != node.phase) continue;
        changes[index] += Bytes(value);
        changes[reading.last + 1] -= Bytes(value);
      }
    }
    AddLargestTransient(changes);
  }

  void AddLargestTransient(const std::vector<double>& changes) {
    std::vector<double> most(stages_.count());
    double live = 0;
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      live += changes[index];
      double& of_stage = most[stages_.Of(graph_.nodes[index].placement)];
      of_stage = std::max(of_stage, live);
    }
    for (int stage = 0; stage < stages_.count(); ++stage) model_.fixed_bytes[stage] += most[stage];
  }

  const Graph& graph_;
  const Hardware& hardware_;
  const Stages stages_;
  const std::vector<int> producers_;
  std::map<Key, int> works_;
  PipelineModel model_;
  std::vector<int> work_of_node_;
};

}  // namespace

ModelledPipeline ModelPipeline(const Graph& graph, const Hardware& hardware, DeviceKind device) {
  return Modeller(graph, hardware).Run(device);
}

}  // namespace troupe
