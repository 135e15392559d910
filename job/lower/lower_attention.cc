#include "job/lower/lower_attention.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/buffer.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/layers.h"
#include "job/lower/regions.h"
#include "job/passes/dictated_splits.h"

namespace troupe {
namespace {

class QueryTrade {
 public:
  QueryTrade(Emitter& emitter, KernelEmitter emit_kernel)
      : emitter_(emitter),
        graph_(emitter.graph()),
        node_(emitter.node()),
        emit_kernel_(emit_kernel) {
    const std::vector<int> mesh_axes = AxesSplittingQueries(graph_, node_);
    const std::vector<int> group = node_.placement->GroupOf(emitter.rank(), mesh_axes);
    mesh_axis_ = mesh_axes[0];
    mirror_ = *(group.rbegin() + (std::ranges::find(group, emitter.rank()) - group.begin()));
  }

  void Run(std::span<const Shard> inputs, std::span<const Shard> outputs) {
    const int rank = emitter_.rank();
    if (mirror_ == rank)
      return Attend({inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()});
    const Halves kept = NewHalves(node_.inputs, rank, false);
    const Halves given = NewHalves(node_.inputs, rank, true);
    const Halves taken = NewHalves(node_.inputs, mirror_, true);
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (!kept.shards[index]) continue;
      const std::vector<Shard> halves = {*kept.shards[index], *given.shards[index]};
      EmitCopyOfOverlaps(emitter_, inputs.subspan(index, 1), halves);
    }
    Exchange(0, given, taken);

    const Halves own = NewHalves(node_.outputs, rank, false);
    const Halves owed = NewHalves(node_.outputs, mirror_, true);
    const Halves returned = NewHalves(node_.outputs, rank, true);
    const std::vector<Shard> first = Attend(kept, inputs, own);
    const std::vector<Shard> second = Attend(taken, inputs, owed);
    Exchange(1, owed, returned);
    for (size_t index = 0; index < outputs.size(); ++index) {
      // Each half has given a term of the keys' and the values' gradients.
      const bool is_sum = !own.shards[index];
      const std::vector<Shard> parts = {first[index],
                                        returned.shards[index].value_or(second[index])};
      if (is_sum) {
        emit_kernel_(node_, ops::kAdd, parts, outputs.subspan(index, 1));
      } else {
        EmitCopyOfOverlaps(emitter_, parts, outputs.subspan(index, 1));
      }
    }
  }

 private:
  // One half of a rank's queries in each operand that has them. They share a buffer, so that they
  // travel as one message.
  struct Halves {
    std::vector<std::optional<Shard>> shards;
    Shard message;
  };

  Halves NewHalves(const ValueIds& values, int rank, bool second) {
    const int buffer = emitter_.NewBuffer(graph_.NameOf(node_) + "/half", 0, node_.per_micro_batch);
    Halves halves;
    int64_t bytes = 0;
    for (const ValueId value : values) {
      std::optional<Shard>& shard = halves.shards.emplace_back();
      const Sbp& entry = graph_.layout(value).sbp[mesh_axis_];
      if (!entry.is_split()) continue;
      Region region = ShardOf(graph_.shape(value), graph_.layout(value), rank);
      const int64_t rows = region.shape[entry.axis];
      region.shape[entry.axis] = second ? rows / 2 : rows - rows / 2;
      if (second) region.start[entry.axis] += rows - rows / 2;
      shard = {buffer, bytes, emitter_.PartOf(graph_.type(value), region)};
      bytes += RoundUp(shard->bytes(), kBufferAlignment);
    }
    emitter_.plan().mutable_buffer(buffer)->set_bytes(bytes);
    halves.message = {buffer, 0, emitter_.PartOf({DType::kBool, {bytes}}, Region::Whole({bytes}))};
    return halves;
  }

  void Exchange(int step, const Halves& sent, const Halves& received) {
    const std::span<const Shard> inputs(&sent.message, sent.message.bytes() > 0 ? 1 : 0);
    const std::span<const Shard> outputs(&received.message, received.message.bytes() > 0 ? 1 : 0);
    if (inputs.empty() && outputs.empty()) return;
    proto::Collective& collective =
        emitter_.AddCollective(proto::Collective::SEND_RECEIVE, step, inputs, outputs);
    if (!inputs.empty()) collective.add_send_to(mirror_);
    if (!outputs.empty()) collective.add_receive_from(mirror_);
    collective.set_sent_bytes(sent.message.bytes());
    collective.set_bytes(sent.message.bytes() + received.message.bytes());
    collective.set_cause(absl::StrCat("ranks trade queries of ", graph_.NameOf(node_),
                                      ", to share its causal work evenly"));
  }

  // On one half. Returns the outputs.
  std::vector<Shard> Attend(const Halves& queries, std::span<const Shard> whole,
                            const Halves& results) {
    std::vector<Shard> inputs;
    std::vector<Shard> outputs;
    inputs.reserve(whole.size());
    outputs.reserve(node_.outputs.size());
    for (size_t index = 0; index < whole.size(); ++index)
      inputs.push_back(queries.shards[index].value_or(whole[index]));
    for (size_t index = 0; index < node_.outputs.size(); ++index) {
      const std::optional<Shard>& half = results.shards[index];
      outputs.push_back(half ? *half : emitter_.NewShard(graph_.values[node_.outputs[index]]));
    }
    Attend(inputs, outputs);
    return outputs;
  }

  void Attend(const std::vector<Shard>& inputs, const std::vector<Shard>& outputs) {
    emit_kernel_(node_, node_.op, inputs, outputs);
    // The op's own count takes a query to see half of the keys, wherever it is.
    const int time = graph_.layout(node_.inputs[0]).sbp[mesh_axis_].axis;
    const Region& queries = inputs[0].region();
    const auto keys = static_cast<double>(inputs[2].region().shape[time]);
    const double seen = static_cast<double>(2 * queries.start[time] + queries.shape[time]) / 2;
    proto::KernelCall& kernel = *emitter_.tasks().back().instruction.mutable_kernel();
    kernel.set_flops(kernel.flops() * 2 * std::min(seen / keys, 1.0));
  }

  Emitter& emitter_;
  const Graph& graph_;
  const Node& node_;
  KernelEmitter emit_kernel_;
  int mesh_axis_ = 0;  // One of those that split the queries.
  int mirror_ = 0;
};

}  // namespace

bool TradesQueries(const Graph& graph, const Node& node) {
  const auto* attention = node.op.If<ops::Attention>();
  // With a window, all queries have about the same work as it is.
  return attention != nullptr && attention->causal && !attention->window_left &&
         !AxesSplittingQueries(graph, node).empty();
}

void LowerTradingQueries(Emitter& emitter, std::span<const Shard> inputs,
                         std::span<const Shard> outputs, KernelEmitter emit_kernel) {
  QueryTrade(emitter, emit_kernel).Run(inputs, outputs);
}

}  // namespace troupe
