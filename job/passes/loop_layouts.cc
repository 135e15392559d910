#include "job/passes/loop_layouts.h"

#include <algorithm>
#include <utility>

#include "job/kinds/step.h"
#include "job/ops/builder.h"

namespace troupe {
namespace {

bool IsStack(const Loop& loop, size_t input) {
  return std::ranges::any_of(loop.body.nodes, [&](const Node& node) {
    return IsStacked(node) && ParameterIndex(node) == input;
  });
}

Graph PlaceBlock(Graph block, const std::vector<Layout>& inputs, BlockChooser choose) {
  for (const Node& node : block.nodes) {
    if (!node.Is(ops::kParameter)) continue;
    Layout layout = inputs[ParameterIndex(node)];
    if (IsStacked(node)) std::ranges::transform(layout.sbp, layout.sbp.begin(), OfRow);
    block.values[node.outputs[0]].layout = std::move(layout);
  }
  choose(block);
  return block;
}

// Ranks that computed the condition a rounding apart would leave the loop at different times, and
// wait for one another for ever. So the first rank's verdict counts for all.
void AgreeOnCondition(Graph& condition, const Placement* placement) {
  if (placement->ranks().size() == 1) return;
  Builder builder(condition, {.placement = placement});
  const Layout everywhere = Layout::Uniform(placement, Sbp::Broadcast());
  const std::string cause = absl::StrCat("in each iteration, all ranks agree whether '",
                                         condition.origins[0].name, "' goes on");
  ValueId& more = condition.outputs[0].value;
  more = builder.Placed(builder.Cast(builder.Reshard(more, everywhere, cause), DType::kI32),
                        everywhere);
  more = builder.Reshard(more, Canonical(Layout::Uniform(placement, Sbp::Partial()), {}), cause);
  more = builder.Placed(builder.Cast(builder.Reshard(more, everywhere, cause), DType::kBool),
                        everywhere);
}

// A state that is B along a mesh axis takes what the body makes of it there. A captured variable's
// gradient thus adds up as a partial sum, and is reduced once, after the loop.
bool AdoptResults(const Graph& body, int states, std::vector<Layout>& layouts) {
  bool changed = false;
  for (int state = 0; state < states; ++state) {
    const Layout& next = body.layout(body.outputs[state].value);
    Layout adopted = layouts[state];
    for (size_t axis = 0; axis < adopted.sbp.size(); ++axis) {
      if (adopted.sbp[axis].is_broadcast()) adopted.sbp[axis] = next.sbp[axis];
    }
    if (adopted == layouts[state]) continue;
    // Units from two layouts may not nest.
    if (adopted != next) {
      for (Sbp& entry : adopted.sbp) entry.unit = 1;
    }
    layouts[state] = std::move(adopted);
    changed = true;
  }
  return changed;
}

}  // namespace

std::shared_ptr<const Loop> PlaceLoop(const Loop& original, std::vector<Layout>& layouts,
                                      BlockChooser choose) {
  const Placement* placement = layouts[0].placement;
  // A sum is paid for once, before the loop. Only a stack stays as it was stored.
  for (size_t input = 0; input < layouts.size(); ++input) {
    if (!IsStack(original, input)) layouts[input] = WithoutPartial(std::move(layouts[input]));
  }
  Loop loop = original;
  do {
    loop.body = PlaceBlock(original.body, layouts, choose);
  } while (AdoptResults(loop.body, loop.states, layouts));
  if (!loop.reverse) {
    loop.condition = PlaceBlock(original.condition, layouts, choose);
    AgreeOnCondition(loop.condition, placement);
  }
  Builder builder(loop.body, {.placement = placement});
  for (int state = 0; state < loop.states; ++state) {
    ValueId& next = loop.body.outputs[state].value;
    next = builder.Reshard(next, layouts[state],
                           absl::StrCat("in each iteration, ", loop.body.values[next].name,
                                        " becomes a state that is ", ToString(layouts[state].sbp)));
    layouts.push_back(layouts[state]);
  }
  layouts.push_back(Layout::Uniform(placement, Sbp::Broadcast()));
  for (const NamedValue& row : std::span(loop.body.outputs).subspan(loop.states)) {
    Layout& stack = layouts.emplace_back(loop.body.layout(row.value));
    std::ranges::transform(stack.sbp, stack.sbp.begin(), OfStack);
  }
  return std::make_shared<const Loop>(std::move(loop));
}

}  // namespace troupe
