#include "job/passes/shard_variables.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "job/kinds/step.h"
#include "job/ops/builder.h"

namespace troupe {
namespace {

struct Gather {
  ValueId variable = kNoValue;
  int first_use = 0;
  int position = 0;  // It goes before this node.
  ValueId gathered = kNoValue;
};

// Gathers are made for one pass of one chunk on one placement.
using Pass = std::tuple<const Placement*, int, Role, bool>;

// Moves each gather ahead of earlier gathers' uses, while what is waiting stays within twice the
// largest variable: enough to hide a layer's gather behind the layer before.
void Prefetch(const Graph& graph, const std::vector<Gather*>& gathers) {
  const auto bytes = [&](const Gather* gather) { return graph.type(gather->variable).bytes(); };
  const int64_t window = 2 * bytes(std::ranges::max(gathers, {}, bytes));
  int64_t waiting = 0;
  size_t oldest = 0;
  for (Gather* gather : gathers) {
    waiting += bytes(gather);
    while (waiting > window) waiting -= bytes(gathers[oldest++]);
    gather->position = gathers[oldest]->first_use;
  }
}

}  // namespace

bool ShardVariables(Graph& graph, std::span<const Layout> stored, Gathering gathering) {
  std::map<ValueId, Layout> used_as;
  for (size_t index = 0; index < graph.variables.size(); ++index) {
    const ValueId value = graph.variables[index].value;
    if (graph.layout(value) == stored[index]) continue;
    used_as[value] = std::exchange(graph.values[value].layout, stored[index]);
  }
  if (used_as.empty()) return false;

  const bool each_pass = gathering == Gathering::kEachPass;
  // A reshard can start from the stored layout, unless the gathered one will be there anyway.
  const auto gathers_first = [&](const Node& node, ValueId input) {
    return used_as.contains(input) && !(each_pass && node.Is(ops::kReshard));
  };
  const auto pass_of = [&](const Node& node, ValueId input) {
    const Placement* placement = graph.layout(input).placement;
    if (!each_pass) return Pass(placement, 0, Role::kForward, false);
    return Pass(placement, graph.origins[node.origin].chunk, node.role, node.per_micro_batch);
  };
  std::map<std::pair<Pass, ValueId>, Gather> gathers;
  std::vector<Gather*> in_order;
  std::map<Pass, std::vector<Gather*>> by_pass;
  for (int index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    for (const ValueId input : node.inputs) {
      if (!gathers_first(node, input)) continue;
      const auto [entry, added] = gathers.insert({{pass_of(node, input), input}, {input, index}});
      if (!added) continue;
      in_order.push_back(&entry->second);
      by_pass[pass_of(node, input)].push_back(&entry->second);
    }
  }
  for (const auto& [pass, members] : by_pass) Prefetch(graph, members);
  std::ranges::stable_sort(in_order, {}, &Gather::position);

  std::deque<Node> nodes = std::exchange(graph.nodes, {});
  auto next = in_order.begin();
  for (int index = 0; index < nodes.size(); ++index) {
    for (; next != in_order.end() && (*next)->position == index; ++next) {
      Gather& gather = **next;
      const Node& user = nodes[gather.first_use];
      Builder builder(graph, user, user.role);
      gather.gathered = builder.Reshard(gather.variable, used_as[gather.variable],
                                        absl::StrCat(each_pass ? "ZeRO 3" : "ZeRO", " stores ",
                                                     graph.values[gather.variable].name, " as ",
                                                     ToString(graph.layout(gather.variable).sbp)));
      builder.last_node().per_micro_batch = each_pass && user.per_micro_batch;
      graph.values[gather.gathered].per_micro_batch = each_pass && user.per_micro_batch;
    }
    Node& node = nodes[index];
    for (ValueId& input : node.inputs) {
      if (gathers_first(node, input)) input = gathers[{pass_of(node, input), input}].gathered;
    }
    graph.nodes.push_back(std::move(node));
  }
  return true;
}

}  // namespace troupe
