// The gradient of an activation reads the activation's argument. Its result, which the next
// weight's gradient needs, can then be had from the same kernel, and need not be kept from the
// forward pass. This pass puts a copy of the activation beside that gradient, where FuseNeighbours
// joins the two.

#include <algorithm>
#include <deque>
#include <map>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

#include "job/fusion/fusion.h"
#include "job/fusion/join_chains.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/chain.h"

namespace troupe {
namespace {

// A reader of the activation waits for at most this many nodes.
constexpr size_t kLookahead = 12;

class Rematerializer {
 public:
  explicit Rematerializer(Graph& graph) : graph_(graph), copies_(graph.values.size(), kNoValue) {}

  bool Run() {
    FindRecipes();
    if (recipes_.empty()) return false;
    for (waiting_ = std::exchange(graph_.nodes, {}); !waiting_.empty();) {
      const ValueIds inputs = waiting_.front().inputs;
      const auto copy = [&](ValueId input) {
        return LacksCopy(input) && CopyBesideGradient(input);
      };
      if (waiting_.front().role == Role::kBackward && std::ranges::any_of(inputs, copy)) continue;
      Append(TakeFirst());
    }
    return true;
  }

 private:
  // The forward functions whose results and large arguments the backward pass all reads.
  void FindRecipes() {
    const std::vector<bool> changing = ChangingValues(graph_);
    std::vector<bool> saved(graph_.values.size());
    for (const Node& node : graph_.nodes) {
      if (node.role != Role::kBackward) continue;
      for (const ValueId input : node.inputs) saved[input] = true;
    }
    for (const Node& node : graph_.nodes) {
      if (node.role != Role::kForward || !IsChainable(graph_, node) ||
          node.Is(ops::kChain, ops::kDropout) || AnyMarked(node.inputs, changing)) {
        continue;
      }
      const ValueId output = node.outputs[0];
      const auto is_free = [&](ValueId input) {
        return saved[input] || !Alike(graph_, input, output);
      };
      if (saved[output] && ElementCount(graph_.shape(output)) > 1 &&
          std::ranges::all_of(node.inputs, is_free)) {
        recipes_.emplace(output, node);
      }
    }
  }

  bool LacksCopy(ValueId value) const {
    return recipes_.contains(value) && copies_[value] == kNoValue;
  }

  Node TakeFirst() {
    Node node = std::move(waiting_.front());
    waiting_.pop_front();
    return node;
  }

  void Append(Node node) {
    for (ValueId& input : node.inputs) {
      if (node.role == Role::kBackward && copies_[input] != kNoValue) input = copies_[input];
    }
    graph_.nodes.push_back(std::move(node));
  }

  // The value, and those on the way to it that have no copy yet, as far as a chain has
  // room for them.
  std::set<ValueId> StepsTo(ValueId value) const {
    ValueIds steps = {value};
    for (size_t next = 0; next < steps.size(); ++next) {
      for (const ValueId input : recipes_.at(steps[next]).inputs) {
        if (LacksCopy(input) && steps.size() < kMostChainSteps / 2) steps.push_back(input);
      }
    }
    return {steps.begin(), steps.end()};
  }

  bool CanTakeIn(const Node& gradient, const std::set<ValueId>& steps) const {
    return gradient.role == Role::kBackward && IsChainable(graph_, gradient) &&
           std::ranges::any_of(steps, [&](ValueId step) {
             const Node& recipe = recipes_.at(step);
             const auto is_shared = [&](ValueId input) {
               return Alike(graph_, input, step) &&
                      (input == step || std::ranges::count(recipe.inputs, input) > 0);
             };
             return recipe.per_micro_batch == gradient.per_micro_batch &&
                    Alike(graph_, gradient.outputs[0], step) &&
                    std::ranges::any_of(gradient.inputs, is_shared);
           });
  }

  // The first waiting node reads `value`. Looks for a gradient that can compute it, and appends the
  // nodes up to that one but for those that need the value.
  bool CopyBesideGradient(ValueId value) {
    const std::set<ValueId> steps = StepsTo(value);
    std::set<ValueId> late;
    std::vector<bool> delayed;
    for (const Node& node : waiting_ | std::views::take(kLookahead)) {
      const bool needs_late =
          std::ranges::any_of(node.inputs, [&](ValueId input) { return late.contains(input); });
      if (!needs_late && CanTakeIn(node, steps)) {
        AppendUpToGradient(delayed, steps);
        return true;
      }
      if (node.role != Role::kBackward) break;
      delayed.push_back(needs_late || std::ranges::count(node.inputs, value) > 0);
      if (delayed.back()) late.insert(node.outputs.begin(), node.outputs.end());
    }
    recipes_.erase(value);
    return false;
  }

  void AppendUpToGradient(const std::vector<bool>& delayed, const std::set<ValueId>& steps) {
    std::vector<Node> later;
    for (const bool delays : delayed) {
      if (delays) {
        later.push_back(TakeFirst());
      } else {
        Append(TakeFirst());
      }
    }
    for (const ValueId step : steps) {
      Node copy = recipes_.at(step);
      Value again = graph_.values[step];
      again.name += "/again";
      copy.role = Role::kBackward;
      copy.outputs = {graph_.AddValue(std::move(again))};
      Append(copy);
      copies_[step] = copy.outputs[0];
    }
    Append(TakeFirst());
    for (Node& node : std::views::reverse(later)) waiting_.push_front(std::move(node));
  }

  Graph& graph_;
  std::deque<Node> waiting_;
  std::map<ValueId, Node> recipes_;
  ValueIds copies_;
};

}  // namespace

bool Rematerialize(Graph& graph) { return Rematerializer(graph).Run(); }

}  // namespace troupe
