#include "job/passes/choose_layouts.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>
#include <vector>

#include "job/kinds/elementwise.h"
#include "job/kinds/layers.h"
#include "job/kinds/losses.h"
#include "job/kinds/movement.h"
#include "job/layout/choose_signature.h"
#include "job/layout/reshard.h"
#include "job/ops/builder.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/passes/dictated_splits.h"
#include "job/passes/loop_layouts.h"

namespace troupe {
namespace {

// What a request asks for, with the chosen entries along the mesh axes that it leaves open.
Layout Completed(const SignatureRequest& request, const Layout& chosen) {
  Layout layout = {request.placement, request.wanted};
  for (size_t axis = 0; axis < layout.sbp.size(); ++axis) {
    if (!layout.sbp[axis].is_any()) continue;
    Sbp& entry = layout.sbp[axis] = chosen.sbp[axis];
    // Mesh axes that cut one axis must deal out the same blocks.
    const auto cuts_too = [&](const Sbp& asked) { return asked.Splits(entry.axis); };
    if (std::ranges::any_of(request.wanted, cuts_too)) entry.unit = 1;
  }
  return layout;
}

class LayoutChooser {
 public:
  explicit LayoutChooser(Graph& graph)
      : graph_(graph),
        versions_(graph.values.size()),
        is_plain_factor_(graph.values.size()),
        is_expansion_(graph.values.size()) {}

  void Run() {
    graph_.DrainNodes([&](Node node) { Place(std::move(node)); });
    graph_.ForEachResult([&](ValueId& value) { value = versions_[value][0]; });
  }

 private:
  // Says what needs a layout. It is asked only when that takes a reshard, which few nodes do.
  using Needer = std::function<std::string()>;

  void Place(Node node) {
    if (GivesPlainFactor(node)) is_plain_factor_[node.outputs[0]] = true;
    if (node.Is(ops::kExpand)) is_expansion_[node.outputs[0]] = true;
    if (node.loop || DefinitionOf(node).storage == OpDefinition::Storage::kInPlace) {
      PlaceAsDictated(std::move(node));
      return;
    }
    if (!DefinitionOf(node).sharding) {  // Inputs and variables come with their layouts.
      versions_[node.outputs[0]] = {node.outputs[0]};
      graph_.nodes.push_back(std::move(node));
      return;
    }
    const SignatureRequest request = RequestFor(node);
    const ChosenSignature& chosen = signatures_.Choose(request);
    const ValueId result = node.outputs[0];
    Builder builder(graph_, node, node.role);

    if (node.Is(ops::kIdentity)) {
      const Layout layout =
          request.required ? Completed(request, chosen.operands[0]) : chosen.operands[0];
      versions_[result] = {Convert(builder, node.inputs[0], layout, NameOf(node))};
      return;
    }
    const ValueIds originals = node.Is(ops::kAttention) ? node.inputs : ValueIds();
    Apply(node, chosen.operands);
    if (node.role == Role::kForward && !AxesSplittingQueries(graph_, node).empty())
      ForgetGathered({originals[1], originals[2]});
    if (!chosen.twice_axes.empty()) ReduceShardsFirst(builder, node, chosen.twice_axes);
    const bool is_own = graph_.origins[node.origin].has_own_sbp && !node.required_sbp.empty();
    graph_.nodes.push_back(std::move(node));
    if (request.required) {
      const auto needer = [&] { return is_own ? "its sbp in the job" : "the layout"; };
      versions_[result] = {
          Convert(builder, result, Completed(request, graph_.layout(result)), needer)};
    }
  }

  // The backward pass then gathers them again, so that no rank keeps all keys of every layer.
  void ForgetGathered(const ValueIds& values) {
    for (const ValueId value : values) versions_[value].resize(1);
  }

  // Whether the node's result is known to be finite and not 0.
  bool GivesPlainFactor(const Node& node) const {
    if (node.Is(ops::kConstant)) {
      return std::isnormal(static_cast<float>(node.op.As<ops::Constant>().value));
    }
    return node.Is(ops::kMeanDivisor) || (node.Is(ops::kIdentity, ops::kReshape, ops::kExpand) &&
                                          is_plain_factor_[node.inputs[0]]);
  }

  // A sum times infinity, or divided by 0, is infinite, but its terms would give NaN: one of them
  // may be 0, and two may differ in sign. So in the forward pass terms are added up before they
  // meet a float that could be either. In a gradient, NaN and infinity both skip the update.
  // Only expert parallelism asks for terms all the same, and its factors are a router's weights.
  void KeepInfinitiesRight(const Node& node, ShardingRule& rule) const {
    if (node.role == Role::kBackward && !node.recompute) return;
    if (!graph_.origins[node.origin].has_own_sbp &&
        std::ranges::any_of(node.required_sbp, &Sbp::is_partial)) {
      return;
    }
    std::erase_if(rule.linear_in, [&](const std::vector<int>& terms) {
      for (int index = 0; index < node.inputs.size(); ++index) {
        const ValueId input = node.inputs[index];
        if (std::ranges::count(terms, index) == 0 && IsFloat(graph_.type(input).dtype) &&
            !is_plain_factor_[input]) {
          return true;
        }
      }
      return false;
    });
  }

  Needer NameOf(const Node& node) const {
    return [this, &node] {
      return absl::StrCat(node.op.name(), " '", graph_.values[node.outputs[0]].name, "'");
    };
  }

  // `layouts` are for the node's inputs, then its outputs.
  void Apply(Node& node, const std::vector<Layout>& layouts) {
    Builder builder(graph_, node, node.role);
    const Needer needer = NameOf(node);
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      node.inputs[input] = Convert(builder, node.inputs[input], layouts[input], needer);
    }
    for (size_t output = 0; output < node.outputs.size(); ++output) {
      graph_.values[node.outputs[output]].layout = layouts[node.inputs.size() + output];
      versions_[node.outputs[output]] = {node.outputs[output]};
    }
  }

  // A loop's layouts follow from its body, and an op that changes a variable goes where that is.
  void PlaceAsDictated(Node node) {
    std::vector<Layout> layouts;
    if (node.loop) {
      for (const ValueId input : node.inputs) {
        const Layout& has = graph_.layout(versions_[input][0]);
        layouts.push_back(
            Canonical({node.placement, SbpOnArrival(has, node.placement)}, graph_.shape(input)));
      }
      node.loop = PlaceLoop(*node.loop, layouts, ChooseLayouts);
    } else {
      layouts.assign(node.inputs.size() + node.outputs.size(), graph_.layout(node.inputs.back()));
      node.placement = layouts[0].placement;
    }
    Apply(node, layouts);
    graph_.nodes.push_back(std::move(node));
  }

  SignatureRequest RequestFor(const Node& node) const {
    SignatureRequest request{.placement = node.placement,
                             .operands = graph_.ShapesOf(node),
                             .wanted = node.required_sbp,
                             .required = !node.required_sbp.empty(),
                             .prefers_partial = node.role == Role::kBackward};
    if (node.placement->ranks().size() > 1) {
      request.rule = DefinitionOf(node).sharding(graph_, node);
      KeepInfinitiesRight(node, request.rule);
    }
    request.bytes.reserve(node.inputs.size() + node.outputs.size());
    request.available.reserve(node.inputs.size());
    for (const ValueId input : node.inputs) {
      request.bytes.push_back(graph_.type(input).bytes());
      std::vector<const Layout*>& layouts = request.available.emplace_back();
      for (const ValueId version : versions_[input]) layouts.push_back(&graph_.layout(version));
      if (layouts.size() == 1) continue;
      // A sum that has been paid for is better than its terms, which would be summed again.
      std::ranges::stable_partition(layouts, [](const Layout* layout) {
        return std::ranges::none_of(layout->sbp, &Sbp::is_partial);
      });
    }
    for (const ValueId output : node.outputs) request.bytes.push_back(graph_.type(output).bytes());
    // A reverse loop's body may not compute again the value that a gradient is of.
    if (node.gradient_of != kNoValue && !versions_[node.gradient_of].empty()) {
      request.wanted = GradientSbp(node);
      request.required = node.Is(ops::kIdentity);
    }
    if (node.placement->ranks().size() > 1) DictateSplits(node, request);
    return request;
  }

  // A gradient lies as its tensor was computed, before any reshard that the job asked for. That
  // mirrors the forward pass: a gather there is a reduce-scatter here, and the other way round.
  Sbps GradientSbp(const Node& node) const {
    const ValueId tensor = node.gradient_of;
    const bool was_computed = !graph_.layout(tensor).sbp.empty();
    Sbps sbp =
        SbpOnArrival(WithoutPartial(graph_.layout(was_computed ? tensor : versions_[tensor][0])),
                     node.placement);
    if (!is_expansion_[tensor] || !node.Is(ops::kIdentity)) return sbp;
    // The sum that follows makes it smaller, so its terms are added up after that.
    const Sbps has = SbpOnArrival(graph_.layout(versions_[node.inputs[0]][0]), node.placement);
    for (size_t axis = 0; axis < sbp.size(); ++axis) {
      if (sbp[axis].is_broadcast() && has[axis].is_partial()) sbp[axis] = Sbp::Partial();
    }
    return sbp;
  }

  // The version of `value` in `layout`, made from the nearest one if it is new.
  ValueId Convert(Builder& builder, ValueId value, const Layout& layout, const Needer& needer) {
    const auto distance = [&](ValueId version) {
      const Layout& has = graph_.layout(version);
      const Sbps arrives = SbpOnArrival(has, layout.placement);
      double traffic = 0;
      for (int axis = 0; axis < arrives.size(); ++axis) {
        traffic += Traffic(arrives[axis], layout.sbp[axis], layout.placement->mesh()[axis]);
      }
      return std::tuple(has != layout, has.placement != layout.placement, traffic);
    };
    ValueIds& versions = versions_[value];
    const ValueId source =
        versions.size() == 1 ? versions[0] : std::ranges::min(versions, {}, distance);
    const Layout& has = graph_.layout(source);
    if (has == layout) return source;
    const auto describe = [&](const Layout& side) {
      const bool moves = has.placement != layout.placement;
      return absl::StrCat(ToString(side.sbp), moves ? " on " : "",
                          moves ? side.placement->name() : "");
    };
    versions.push_back(
        builder.Reshard(source, layout,
                        absl::StrCat(graph_.values[value].name, " is ", describe(has), " but ",
                                     needer(), " needs ", describe(layout))));
    return versions.back();
  }

  // Appends `node` over the shards, and leaves `node` to run over their gathered results.
  void ReduceShardsFirst(Builder& builder, Node& node, const std::vector<int>& mesh_axes) {
    Value rows = graph_.values[node.outputs[0]];
    Layout& gathered = graph_.values[node.outputs[0]].layout;
    for (const int axis : mesh_axes) {
      rows.type.shape[gathered.sbp[axis].axis] *= node.placement->mesh()[axis];
      gathered.sbp[axis] = Sbp::Broadcast();
    }
    const std::string cause = absl::StrCat(rows.name, " combines the results of its shards");
    Node first = node;
    first.outputs = {graph_.AddValue(std::move(rows))};
    Resize(graph_, first);
    graph_.nodes.push_back(std::move(first));
    node.inputs = {builder.Reshard(graph_.nodes.back().outputs[0], gathered, cause)};
  }

  Graph& graph_;
  SignatureCache signatures_;
  // For each value of the graph as it came, the values that now hold it, in the order they were
  // made.
  std::vector<ValueIds> versions_;
  // Both by value of the graph as it came.
  std::vector<bool> is_plain_factor_;
  std::vector<bool> is_expansion_;
};

}  // namespace

void ChooseLayouts(Graph& graph) { LayoutChooser(graph).Run(); }

}  // namespace troupe
