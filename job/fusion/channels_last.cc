// Tensor cores convolve images that are stored as [samples, height, width, channels]. This pass
// gives each convolution such twins of its operands, and lets the ops that read its result work on
// twins too. Every original stays defined, as a transpose that is dropped if nothing reads it.

#include <algorithm>
#include <array>
#include <string_view>

#include "job/chain.h"
#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"

namespace troupe {
namespace {

constexpr int kAxes = 4;
// Where each axis of an image goes.
constexpr std::array<int, kAxes> kMovedAxis = {0, 3, 1, 2};

bool Convolves(const Node& node) { return node.op->name.starts_with("conv2d"); }

// Whether its kernel takes `channels_last`.
bool KnowsChannels(const Node& node) {
  const std::string_view kind = node.op->name;
  return Convolves(node) || node.Is("channel_sum") ||
         kind.find("pool2d") != std::string_view::npos ||
         kind.find("batch_norm") != std::string_view::npos;
}

bool HasOneAxis(const Node& node) {
  return node.Is("slice") || node.Is("pad") || node.Is("concat");
}

// Dropout draws by an element's place in the original.
bool IsElementwise(const Node& node) {
  return node.Is("identity") ||
         (!node.Is("dropout") && !StepsOf(node.op->name, node.attributes).empty());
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
    return KnowsChannels(node) || HasOneAxis(node) || node.Is("sum") ||
           (IsElementwise(node) && IsImage(node.outputs[0]));
  }

  void Rewrite(Node node) {
    for (ValueId& input : node.inputs) {
      const bool broadcasts = IsElementwise(node) && ElementCount(graph_.shape(input)) != 1;
      if (IsImage(input) || broadcasts) input = TwinOf(input, node);
    }
    const std::vector<ValueId> originals = node.outputs;
    for (ValueId& output : node.outputs) {
      if (!IsImage(output)) continue;
      computed_as_twin_[output] = true;
      twins_[output] = NewTwin(output);
      output = twins_[output];
    }
    MoveAxes(node);
    rewriter_.Append(node);
    for (const ValueId original : originals) {
      if (IsImage(original)) DefineAsMove(original, node, twins_[original], {0, 3, 1, 2});
    }
  }

  static void MoveAxes(Node& node) {
    Attributes& attributes = node.attributes;
    if (KnowsChannels(node)) {
      attributes.Set("channels_last", int64_t{1});
    } else if (HasOneAxis(node)) {
      attributes.Set("axis", int64_t{kMovedAxis[attributes.Integer("axis")]});
    } else if (node.Is("sum")) {
      Shape axes = attributes.Integers("axes");
      for (int64_t& axis : axes) axis = kMovedAxis[axis];
      std::ranges::sort(axes);
      attributes.Set("axes", std::move(axes));
    }
  }

  ValueId TwinOf(ValueId value, const Node& reader) {
    if (twins_[value] != kNoValue) return twins_[value];
    const ValueId image = IsImage(value) ? value : WithAllAxes(value, reader);
    twins_[value] = NewTwin(image);
    DefineAsMove(twins_[value], reader, image, {0, 2, 3, 1});
    return twins_[value];
  }

  // As broadcasting would see it.
  ValueId WithAllAxes(ValueId value, const Node& reader) {
    Shape shape = graph_.shape(value);
    const int missing = kAxes - static_cast<int>(shape.size());
    shape.insert(shape.begin(), missing, 1);
    const ValueId image = rewriter_.NewValue(value, std::move(shape));
    for (Sbp& entry : graph_.values[image].layout.sbp) {
      if (entry.is_split()) entry.axis += missing;
    }
    rewriter_.Define(image, reader, "reshape", {value});
    return image;
  }

  ValueId NewTwin(ValueId image) {
    const Shape& shape = graph_.shape(image);
    const ValueId twin = rewriter_.NewValue(image, {shape[0], shape[2], shape[3], shape[1]});
    for (Sbp& entry : graph_.values[twin].layout.sbp) {
      if (entry.is_split()) entry.axis = kMovedAxis[entry.axis];
    }
    return twin;
  }

  // With one channel or one pixel, as in a bias or a 1 x 1 window, no element moves.
  void DefineAsMove(ValueId output, const Node& like, ValueId input, const Shape& permutation) {
    Shape long_axes = permutation;
    std::erase_if(long_axes, [&](int64_t axis) { return graph_.shape(input)[axis] == 1; });
    if (std::ranges::is_sorted(long_axes))
      return rewriter_.Define(output, like, "reshape", {input});
    rewriter_.Define(output, like, "transpose", {input}, {{"perm", permutation}});
  }

  Graph& graph_;
  Rewriter rewriter_;
  std::vector<ValueId> twins_;
  std::vector<bool> computed_as_twin_;
};

}  // namespace

void StoreChannelsLast(Graph& graph) {
  if (std::ranges::any_of(graph.nodes, Convolves)) ChannelMover(graph).Run();
}

}  // namespace troupe
