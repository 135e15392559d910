// Convolutions are fastest on images that are stored as [samples, height, width, channels]. This
// pass gives each convolution such twins of its operands, and lets the ops that read its result
// work on twins too. Every original stays defined, as a transpose that is dropped if nothing reads
// it.

#include <algorithm>
#include <string_view>

#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/chain.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

constexpr int kAxes = 4;

bool Convolves(const Node& node) { return DefinitionOf(node).prefers_channels_last; }

// Dropout draws by an element's place in the original.
bool IsElementwise(const Node& node) {
  return node.Is(ops::kIdentity) || (!node.Is(ops::kDropout) && !AsChain(node.op).steps.empty());
}

class ChannelMover {
 public:
  explicit ChannelMover(Graph& graph)
      : graph_(graph),
        rewriter_(graph),
        twins_(graph.values.size(), kNoValue),
        computed_as_twin_(graph.values.size()) {}

  void Run() {
    rewriter_.Run([&](Node node) {
      if (Convolves(node) || Follows(node)) return Rewrite(std::move(node));
      rewriter_.Append(std::move(node));
    });
  }

 private:
  bool IsImage(ValueId value) const { return graph_.shape(value).size() == kAxes; }

  bool Follows(const Node& node) const {
    if (!AnyMarked(node.inputs, computed_as_twin_)) return false;
    if (IsElementwise(node) || node.Is(ops::kExpand)) return IsImage(node.outputs[0]);
    return DefinitionOf(node).to_channels_last != nullptr;
  }

  void Rewrite(Node node) {
    for (ValueId& input : node.inputs) {
      const bool broadcasts = IsElementwise(node) && ElementCount(graph_.shape(input)) != 1;
      if (IsImage(input) || broadcasts) input = TwinOf(input, node);
    }
    const ValueIds originals = node.outputs;
    for (ValueId& output : node.outputs) {
      if (!IsImage(output)) continue;
      computed_as_twin_[output] = true;
      twins_[output] = NewTwin(output);
      output = twins_[output];
    }
    if (const auto move_axes = DefinitionOf(node).to_channels_last) move_axes(node.op);
    rewriter_.Append(node);
    for (const ValueId original : originals) {
      if (IsImage(original)) DefineAsMove(original, node, twins_[original], {0, 3, 1, 2});
    }
  }

  ValueId TwinOf(ValueId value, const Node& reader) {
    if (twins_[value] != kNoValue) return twins_[value];
    const ValueId image = WithAxes(kAxes, value, reader);
    const ValueId twin = NewTwin(image);
    DefineAsMove(twin, reader, image, {0, 2, 3, 1});
    // An axis of samples would have to be split with a batch of one sample.
    twins_[value] = IsImage(value) ? twin : WithAxes(kAxes - 1, twin, reader);
    return twins_[value];
  }

  // With leading axes of size 1 added or dropped, which makes no difference to broadcasting.
  ValueId WithAxes(int axes, ValueId value, const Node& reader) {
    Shape shape = graph_.shape(value);
    const int added = axes - static_cast<int>(shape.size());
    if (added == 0) return value;
    shape.insert(shape.begin(), std::max(added, 0), 1);
    shape.erase(shape.begin(), shape.end() - axes);
    const ValueId result = rewriter_.NewValue(value, std::move(shape));
    for (Sbp& entry : graph_.values[result].layout.sbp) {
      if (entry.is_split()) entry.axis += added;
    }
    rewriter_.DefineAsReshape(result, reader, value);
    return result;
  }

  ValueId NewTwin(ValueId image) {
    const Shape& shape = graph_.shape(image);
    const ValueId twin = rewriter_.NewValue(image, {shape[0], shape[2], shape[3], shape[1]});
    for (Sbp& entry : graph_.values[twin].layout.sbp) {
      if (entry.is_split()) entry.axis = kChannelsLastAxis[entry.axis];
    }
    return twin;
  }

  // With one channel or one pixel, as in a bias or a 1 x 1 window, no element moves. An axis that
  // is split counts as long even so, because some ranks have none of it.
  void DefineAsMove(ValueId output, const Node& like, ValueId input, const Shape& permutation) {
    Shape long_axes = permutation;
    std::erase_if(long_axes, [&](int64_t axis) {
      const auto splits = [&](const Sbp& entry) { return entry.Splits(static_cast<int>(axis)); };
      return graph_.shape(input)[axis] == 1 &&
             std::ranges::none_of(graph_.layout(input).sbp, splits);
    });
    if (std::ranges::is_sorted(long_axes)) return rewriter_.DefineAsReshape(output, like, input);
    rewriter_.Define(output, like, ops::kTranspose({.perm = permutation}), {input});
  }

  Graph& graph_;
  Rewriter rewriter_;
  ValueIds twins_;
  std::vector<bool> computed_as_twin_;
};

}  // namespace

bool StoreChannelsLast(Graph& graph) {
  if (std::ranges::none_of(graph.nodes, Convolves)) return false;
  ChannelMover(graph).Run();
  return true;
}

}  // namespace troupe
