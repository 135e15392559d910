#include "job/passes/buckets.h"

#include <algorithm>
#include <list>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "job/kinds/step.h"
#include "job/layout/reshard.h"

namespace troupe {
namespace {

using Kind = ReshardStep::Kind;

std::vector<ReshardStep> StepsOf(const Graph& graph, const Node& node) {
  return PlanReshard(graph.shape(node.inputs[0]), graph.layout(node.inputs[0]),
                     graph.layout(node.outputs[0]));
}

// Whether the pieces of a gather or a reduce-scatter lie one after another in the whole.
bool DealsRows(const ReshardStep& step) {
  const Sbps& sbp = (step.kind == Kind::kAllGather ? step.from : step.to).sbp;
  return std::ranges::all_of(step.mesh_axes, [&](int axis) { return sbp[axis].Splits(0); });
}

// By value: whether it is a variable, or was made of one alone, as its BF16 copy is. A running
// average is left out, because it changes during the step.
std::vector<bool> Weights(const Graph& graph) {
  std::vector<bool> variables(graph.values.size());
  for (const Variable& variable : graph.variables)
    variables[variable.value] = variable.trained || graph.effects.empty();
  std::vector<bool> weights = variables;
  for (const Node& node : graph.nodes) {
    if (node.inputs.size() == 1 && variables[node.inputs[0]] && !node.outputs.empty())
      weights[node.outputs[0]] = !node.Is(ops::kReshard);
  }
  return weights;
}

class Bucketer {
 public:
  Bucketer(Graph& graph, Packing packing) : graph_(graph), packing_(packing) {
    if (!packs()) return;
    producers_ = Producers(graph);
    is_weight_ = Weights(graph);
  }

  void Run() {
    Collect();
    for (const auto& [key, series] : series_) Divide(series);
    if (reorders_) return Reorder();
    std::erase_if(graph_.nodes, [](const Node& node) { return !node.op; });
  }

 private:
  struct Member {
    int position = 0;
    int64_t bytes = 0;
  };
  // The collectives that can share buckets.
  struct Series {
    Kind kind = Kind::kAllReduce;
    std::vector<Member> members;
  };
  // The ranks, when they run, the dtype, and the mesh axes of each step.
  using Key =
      std::tuple<const Placement*, int, Role, bool, DType, Kind, std::vector<std::vector<int>>>;

  bool packs() const { return packing_ != Packing::kNone; }

  bool Joins(const Node& node, const std::vector<ReshardStep>& steps) const {
    const auto are = [&](std::initializer_list<Kind> kinds) {
      return std::ranges::equal(steps, kinds, {}, &ReshardStep::kind);
    };
    if (node.gradients.empty()) return are({Kind::kAllGather}) && DealsRows(steps[0]);
    if (are({Kind::kAllReduce})) return !node.per_micro_batch;
    return packs() &&
           (are({Kind::kReduceScatter}) || are({Kind::kReduceScatter, Kind::kAllReduce})) &&
           DealsRows(steps[0]);
  }

  void Collect() {
    for (int position = 0; position < graph_.nodes.size(); ++position) {
      const Node& node = graph_.nodes[position];
      if (!node.Is(ops::kReshard) || node.role == Role::kUpdate) continue;
      if (node.gradients.empty() && !(packs() && is_weight_[node.inputs[0]])) continue;
      const std::vector<ReshardStep> steps = StepsOf(graph_, node);
      if (!Joins(node, steps)) continue;
      std::vector<std::vector<int>> axes(steps.size());
      std::ranges::transform(steps, axes.begin(), &ReshardStep::mesh_axes);
      const Value& whole = graph_.values[node.gradients.empty() ? node.outputs[0] : node.inputs[0]];
      Series& series = series_[{node.placement, node.phase, node.role, node.per_micro_batch,
                                whole.type.dtype, steps[0].kind, std::move(axes)}];
      series.kind = steps[0].kind;
      // Every rank must draw the same lines, so all go by the first rank's shard.
      const Region shard = ShardOf(whole.type.shape, whole.layout, node.placement->ranks()[0]);
      series.members.push_back({position, ElementCount(shard.shape) * SizeOf(whole.type.dtype)});
    }
  }

  void Divide(const Series& series) {
    int64_t limit = kBucketBytes;
    if (series.kind != Kind::kAllReduce) {
      const int64_t fewest = packing_ == Packing::kFewBuckets ? 12 : 100;
      int64_t total = 0;
      for (const Member& member : series.members) total += member.bytes;
      limit = std::min(limit, total / fewest);
    }
    std::vector<int> bucket;
    int64_t bytes = 0;
    for (const Member& member : series.members) {
      // A large one goes alone, and straight from where it lies.
      if (series.kind != Kind::kAllReduce && member.bytes > limit) continue;
      if (!bucket.empty() && bytes + member.bytes > limit) {
        Join(series.kind, std::exchange(bucket, {}));
        bytes = 0;
      }
      bucket.push_back(member.position);
      bytes += member.bytes;
    }
    Join(series.kind, bucket);
  }

  void Join(Kind kind, const std::vector<int>& positions) {
    if (positions.size() < (kind == Kind::kAllReduce ? 1 : 2)) return;
    const bool gathers = kind == Kind::kAllGather;
    const int place = gathers ? positions.front() : positions.back();
    Node bucket = graph_.nodes[place];
    bucket.op = ops::kBucket;
    bucket.inputs.clear();
    bucket.outputs.clear();
    bucket.gradients.clear();
    for (const int position : positions) {
      Node member = std::exchange(graph_.nodes[position], {});
      bucket.inputs.push_back(member.inputs[0]);
      bucket.outputs.push_back(member.outputs[0]);
      if (!gathers) bucket.gradients.push_back(std::move(member.gradients[0]));
      if (gathers && producers_[member.inputs[0]] > place)
        hoisted_.emplace(place, producers_[member.inputs[0]]);
    }
    if (positions.size() > 1) bucket.cause = CauseOf(bucket);
    reorders_ |= kind != Kind::kAllReduce;
    graph_.nodes[place] = std::move(bucket);
  }

  std::string CauseOf(const Node& bucket) const {
    const std::string count = absl::StrCat(" (", bucket.inputs.size(), " variables)");
    if (bucket.gradients.empty()) {
      return absl::StrCat(graph_.values[bucket.outputs.front()].name, " to ",
                          graph_.values[bucket.outputs.back()].name, count,
                          " are stored in shards");
    }
    const bool scatters = StepsOf(graph_, bucket)[0].kind == Kind::kReduceScatter;
    return absl::StrCat("the gradients of ", bucket.gradients.front(), " to ",
                        bucket.gradients.back(), count, " are P but their updates need ",
                        scatters ? "S" : "B");
  }

  // What makes a gather's inputs moves up to it. What reads a reduction too early waits until the
  // next one starts, so that it overlaps the work in between.
  void Reorder() {
    std::deque<Node> nodes = std::exchange(graph_.nodes, {});
    defined_.resize(graph_.values.size());
    for (int position = 0; position < nodes.size(); ++position) {
      for (auto [entry, end] = hoisted_.equal_range(position); entry != end; ++entry) {
        if (nodes[entry->second].op) Append(std::exchange(nodes[entry->second], {}));
      }
      Node& node = nodes[position];
      if (!node.op) continue;
      if (!waiting_.empty() && (!node.gradients.empty() || node.role == Role::kUpdate ||
                                node.phase != waiting_.front().phase)) {
        AppendWaiting();
      }
      if (IsReady(node)) {
        Append(std::move(node));
      } else {
        waiting_.push_back(std::move(node));
      }
    }
  }

  bool IsReady(const Node& node) const {
    return std::ranges::all_of(node.inputs, [&](ValueId input) { return defined_[input]; });
  }

  void Append(Node node) {
    for (const ValueId output : node.outputs) defined_[output] = true;
    graph_.nodes.push_back(std::move(node));
  }

  void AppendWaiting() {
    for (size_t before = 0; std::exchange(before, waiting_.size()) != waiting_.size();) {
      for (auto node = waiting_.begin(); node != waiting_.end();) {
        if (!IsReady(*node)) {
          ++node;
          continue;
        }
        Append(std::move(*node));
        node = waiting_.erase(node);
      }
    }
  }

  Graph& graph_;
  const Packing packing_;
  std::vector<int> producers_;
  std::vector<bool> is_weight_;
  std::map<Key, Series> series_;
  bool reorders_ = false;
  std::multimap<int, int>
      hoisted_;  // The position of a bucket, and of a node that must precede it.
  std::vector<bool> defined_;
  std::list<Node> waiting_;
};

}  // namespace

void FillBuckets(Graph& graph, Packing packing) { Bucketer(graph, packing).Run(); }

bool MoveToBackground(Graph& graph) {
  const std::vector<bool> is_weight = Weights(graph);
  std::vector<Node*> bulk;
  bool has_other_traffic = false;
  for (Node& node : graph.nodes) {
    if (!node.Is(ops::kReshard, ops::kBucket) || node.role == Role::kUpdate) continue;
    const std::vector<ReshardStep> steps = StepsOf(graph, node);
    const auto has = [&](Kind kind) {
      return std::ranges::count(steps, kind, &ReshardStep::kind) > 0;
    };
    // All exchanges share one communicator, and so one stream.
    const bool exchanges = has(Kind::kSend) || has(Kind::kAllToAll);
    if (!exchanges && (!node.gradients.empty() || is_weight[node.inputs[0]])) {
      bulk.push_back(&node);
    } else if (ElementCount(graph.shape(node.inputs[0])) > 1) {
      has_other_traffic |= steps.size() > 1 || !has(Kind::kLocal);
    }
  }
  for (Node* node : bulk) node->background = has_other_traffic;
  return has_other_traffic;
}

}  // namespace troupe
