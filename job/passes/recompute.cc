#include "job/passes/recompute.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace troupe {
namespace {

class Recomputer {
 public:
  explicit Recomputer(Graph& graph)
      : graph_(graph),
        producers_(Producers(graph)),
        original_(std::exchange(graph.nodes, {})),
        copied_(original_.size()),
        copies_(graph.values.size(), kNoValue) {}

  void Run() {
    for (const Node& node : original_) {
      if (node.role == Role::kForward) {
        graph_.nodes.push_back(node);
        continue;
      }
      for (const int index : MissingCopies(node)) AppendCopy(original_[index]);
      Append(node);
    }
  }

 private:
  // What came from another placement is kept: asking for it again would stall the pipeline. So
  // is a single number, which takes no room and may have taken a collective.
  bool IsDropped(ValueId value, const Node& reader) const {
    const Node& producer = original_[producers_[value]];
    return producer.recompute && producer.placement == reader.placement &&
           ElementCount(graph_.shape(value)) > 1;
  }

  // The marked nodes that `reader` needs and that have no copy yet, in their forward order.
  std::vector<int> MissingCopies(const Node& reader) {
    std::vector<int> missing;
    for (size_t next = 0; next <= missing.size(); ++next) {
      const Node& node = next == 0 ? reader : original_[missing[next - 1]];
      for (const ValueId input : node.inputs) {
        if (!IsDropped(input, node) || copied_[producers_[input]]) continue;
        copied_[producers_[input]] = true;
        missing.push_back(producers_[input]);
      }
    }
    std::ranges::sort(missing);
    return missing;
  }

  void AppendCopy(Node node) {
    node.role = Role::kBackward;
    for (ValueId& output : node.outputs) {
      Value value = graph_.values[output];
      value.name += "/again";
      copies_[output] = graph_.AddValue(std::move(value));
      output = copies_[output];
    }
    Append(std::move(node));
  }

  void Append(Node node) {
    for (ValueId& input : node.inputs) {
      if (IsDropped(input, node)) input = copies_[input];
    }
    graph_.nodes.push_back(std::move(node));
  }

  Graph& graph_;
  const std::vector<int> producers_;
  const std::deque<Node> original_;
  std::vector<bool> copied_;
  ValueIds copies_;
};

}  // namespace

bool Recompute(Graph& graph) {
  if (std::ranges::none_of(graph.nodes, &Node::recompute)) return false;
  Recomputer(graph).Run();
  return true;
}

}  // namespace troupe
