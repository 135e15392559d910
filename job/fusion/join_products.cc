// Products of one input with several weights become one product with those weights side by side,
// and slices of its result. Autograd then joins the backward products as well. The weights have to
// be copied together, and the results apart unless attention reads them in place, so products are
// joined only where that moves fewer bytes than it saves.

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/layers.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/ops/builder.h"

namespace troupe {
namespace {

struct Projection {
  const Node* product = nullptr;
  const Node* bias = nullptr;  // The sum that follows it.

  ValueId result() const { return (bias != nullptr ? bias : product)->outputs[0]; }
};
using Group = std::vector<Projection>;

class ProductJoiner {
 public:
  explicit ProductJoiner(Graph& graph)
      : graph_(graph),
        uses_(UsesWithResults(graph)),
        nodes_(std::exchange(graph.nodes, {})),
        variables_(graph.values.size()),
        sole_readers_(graph.values.size()) {
    for (const Variable& variable : graph.variables) variables_[variable.value] = &variable;
    for (const Node& node : nodes_) {
      for (const ValueId input : node.inputs) {
        if (uses_[input] == 1) sole_readers_[input] = &node;
      }
    }
  }

  void Run() {
    std::map<const Node*, Group> leaders;
    std::vector<bool> replaced(uses_.size());
    for (auto& [key, group] : Groups()) {
      if (std::ranges::count(group, nullptr, &Projection::bias) > 0) {
        for (Projection& projection : group) projection.bias = nullptr;
      }
      const Node* first = group[0].product;
      const bool read_in_place = SortAsAttentionReads(group);
      if (!Pays(group, read_in_place)) continue;
      for (const Projection& projection : group) {
        replaced[projection.product->outputs[0]] = replaced[projection.result()] = true;
      }
      leaders.emplace(first, std::move(group));
    }
    for (const Node& node : nodes_) {
      if (leaders.contains(&node)) Join(leaders.at(&node));
      if (!AnyMarked(node.outputs, replaced)) graph_.nodes.push_back(node);
    }
  }

 private:
  // The input, `transpose_b`, the placement, and whether they are recomputed and trained.
  using Key = std::tuple<ValueId, bool, const Placement*, bool, bool>;

  std::map<Key, Group> Groups() const {
    std::map<Key, Group> groups;
    for (const Node& node : nodes_) {
      if (!node.Is(ops::kMatmul) || node.op.As<ops::Matmul>().transpose_a ||
          !HasParameter(node, 2)) {
        continue;
      }
      groups[{node.inputs[0], node.op.As<ops::Matmul>().transpose_b, node.placement, node.recompute,
              IsTrained(node)}]
          .push_back({&node, BiasAfter(node)});
    }
    return groups;
  }

  // Whether its second input is a variable that every rank has whole.
  bool HasParameter(const Node& node, size_t axes) const {
    const ValueId value = node.inputs[1];
    return node.required_sbp.empty() && variables_[value] != nullptr &&
           !variables_[value]->stored_as_bf16 && graph_.shape(value).size() == axes &&
           graph_.layout(value) == Layout::Uniform(node.placement, Sbp::Broadcast());
  }
  bool IsTrained(const Node& node) const { return variables_[node.inputs[1]]->trained; }
  int64_t ColumnsOf(const Node& product) const { return graph_.shape(product.outputs[0]).back(); }

  const Node* BiasAfter(const Node& product) const {
    const Node* sum = sole_readers_[product.outputs[0]];
    const bool is_bias = sum != nullptr && sum->Is(ops::kAdd) && HasParameter(*sum, 1) &&
                         sum->placement == product.placement &&
                         sum->recompute == product.recompute &&
                         IsTrained(*sum) == IsTrained(product) &&
                         graph_.shape(sum->inputs[1])[0] == ColumnsOf(product);
    return is_bias ? sum : nullptr;
  }

  // If the results are only cut into heads for one attention, puts them in the order q, k, v.
  bool SortAsAttentionReads(Group& group) const {
    if (group.size() != 3 || graph_.shape(group[0].result()).size() != 3) return false;
    Group sorted(group.size());
    const Node* attention = nullptr;
    for (const Projection& projection : group) {
      ValueId value = projection.result();
      for (const OpKind kind : std::initializer_list<OpKind>{ops::kReshape, ops::kTranspose}) {
        if (sole_readers_[value] == nullptr || !sole_readers_[value]->Is(kind)) return false;
        value = sole_readers_[value]->outputs[0];
      }
      const Node* reader = sole_readers_[value];
      if (attention == nullptr) attention = reader;
      if (reader == nullptr || reader != attention || !reader->Is(ops::kAttention)) return false;
      const auto position = std::ranges::find(reader->inputs, value) - reader->inputs.begin();
      if (position >= std::ssize(sorted)) return false;
      sorted[position] = projection;
    }
    group = std::move(sorted);
    return true;
  }

  // Counts the BF16 elements that one rank reads or writes in a step.
  bool Pays(const Group& group, bool read_in_place) const {
    constexpr size_t kMostJoined = 8;
    if (group.size() < 2 || group.size() > kMostJoined) return false;
    const Node& first = *group[0].product;
    const Shape& x = graph_.shape(first.inputs[0]);
    const auto depth = static_cast<double>(x.back());
    const double rows = static_cast<double>(ElementCount(std::span(x).first(x.size() - 1))) /
                        static_cast<double>(first.placement->ranks().size());
    double columns = 0;
    for (const Projection& projection : group) {
      columns += static_cast<double>(ColumnsOf(*projection.product));
    }
    // Each further product reads x in both passes, and writes, reads and adds a term of dx.
    const double saved = 5 * rows * depth * static_cast<double>(group.size() - 1);
    // A copy reads and writes. The weights' gradients are F32.
    const double copied = (read_in_place ? 0 : 4 * rows * columns) + 6 * depth * columns;
    return saved > copied;
  }

  void Join(const Group& group) {
    const Node& first = *group[0].product;
    Builder builder(
        graph_,
        {.placement = first.placement, .origin = first.origin, .recompute = first.recompute});
    std::string name;

    for (const Projection& projection : group) {
      absl::StrAppend(&name, name.empty() ? "" : " | ", graph_.NameOf(*projection.product));
    }
    const auto parameters = [&](const Node* Projection::* member, int64_t axis) {
      std::vector<ValueId> parts;
      parts.reserve(group.size());
      for (const Projection& projection : group) parts.push_back((projection.*member)->inputs[1]);

      return builder.Emit(ops::kConcat({axis}), std::move(parts));
    };
    const ValueId weights =
        parameters(&Projection::product, first.op.As<ops::Matmul>().transpose_b ? 0 : 1);
    ValueId joint = builder.Emit(first.op, {first.inputs[0], weights});
    graph_.values[joint].name = std::move(name);
    if (group[0].bias != nullptr) {
      joint = builder.Emit(ops::kAdd, {joint, parameters(&Projection::bias, 0)});
    }
    int64_t start = 0;
    for (const Projection& projection : group) {
      builder.Slice(joint, std::ssize(graph_.shape(joint)) - 1, start,
                    ColumnsOf(*projection.product));
      builder.last_node().outputs[0] = projection.result();
      builder.last_node().origin = projection.product->origin;
      start += ColumnsOf(*projection.product);
    }
  }

  Graph& graph_;
  const std::vector<int> uses_;
  const std::deque<Node> nodes_;
  std::vector<const Variable*> variables_;  // These two are by value.
  std::vector<const Node*> sole_readers_;
};

}  // namespace

void JoinProducts(Graph& graph) { ProductJoiner(graph).Run(); }

}  // namespace troupe
