#include "job/passes/buckets.h"

#include <map>
#include <utility>
#include <vector>

#include "job/kinds/step.h"
#include "job/layout/reshard.h"
#include "job/ops/registry.h"

namespace troupe {

void BucketGradients(Graph& graph, int64_t bucket_bytes) {
  struct Open {
    Node* last = nullptr;
    int64_t bytes = 0;
  };
  std::map<std::pair<const Placement*, std::vector<int>>, Open> open;
  for (Node& node : graph.nodes) {
    if (node.gradients.empty() || node.per_micro_batch) continue;
    const Value& gradient = graph.values[node.inputs[0]];
    const std::vector<ReshardStep> steps =
        PlanReshard(gradient.type.shape, gradient.layout, graph.layout(node.outputs[0]));
    if (steps.size() != 1 || steps[0].kind != ReshardStep::Kind::kAllReduce) continue;

    // Every rank must draw the same lines, so all go by the first rank's shard.
    const Region shard = ShardOf(gradient.type.shape, gradient.layout, node.placement->ranks()[0]);
    const int64_t bytes = ElementCount(shard.shape) * SizeOf(gradient.type.dtype);
    Open& bucket = open[{node.placement, steps[0].mesh_axes}];
    node.op = ops::kBucket;
    if (bucket.last == nullptr || bucket.bytes + bytes > bucket_bytes) {
      bucket = {&node, bytes};
      continue;
    }
    Node& earlier = *bucket.last;
    earlier.inputs.push_back(node.inputs[0]);
    earlier.outputs.push_back(node.outputs[0]);
    earlier.gradients.push_back(node.gradients[0]);
    node.inputs = std::move(earlier.inputs);
    node.outputs = std::move(earlier.outputs);
    node.gradients = std::move(earlier.gradients);
    node.cause =
        absl::StrCat("the gradients of ", node.gradients.front(), " to ", node.gradients.back(),
                     " (", node.gradients.size(), " variables) are P but their updates need B");
    earlier.op = {};
    bucket = {&node, bucket.bytes + bytes};
  }
  std::erase_if(graph.nodes, [](const Node& node) { return !node.op; });
}

}  // namespace troupe
