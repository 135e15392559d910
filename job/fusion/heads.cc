// A projection writes [batch, time, heads, width], and attention is defined on [batch, heads, time,
// width]. Its kernels can read either. This pass moves it to the first form by putting transposes
// around it, which then cancel the model's own. The same goes for the slices of a joint projection.

#include <algorithm>
#include <optional>
#include <span>

#include "job/fusion/fusion.h"
#include "job/fusion/rewriter.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/layers.h"
#include "job/kinds/movement.h"
#include "job/kinds/step.h"

namespace troupe {
namespace {

constexpr int64_t kHeadsAxis = 2;  // When time-major.

Shape SwappingPermutation() { return {0, 2, 1, 3}; }

bool Swaps(const Node& node) {
  return node.Is(ops::kTranspose) && node.op.As<ops::Transpose>().perm == SwappingPermutation();
}

class HeadsRewriter {
 public:
  explicit HeadsRewriter(Graph& graph) : graph_(graph), rewriter_(graph) {}

  void Run() {
    rewriter_.Run([&](Node node) {
      if (node.Is(ops::kAttention)) {
        RewriteAttention(std::move(node), 0, 3);
      } else if (node.Is(ops::kAttentionBackward)) {
        RewriteAttention(std::move(node), 1, 5);
      } else if (KeepsHeads(node) && IsSwapped(node.inputs[0])) {
        MoveBeforeSwap(std::move(node));
      } else if (const std::optional<ValueId> source = SameElements(node)) {
        rewriter_.DefineAsReshape(node.outputs[0], node, *source);
      } else if (ValueIds parts = PaddedParts(node); !parts.empty()) {
        DefineAsJoined(node, std::move(parts));
      } else {
        rewriter_.Append(std::move(node));
      }
    });
  }

 private:
  bool IsSwapped(ValueId value) const { return Swaps(rewriter_.ProducerOf(value)); }

  std::optional<ValueId> SameElements(const Node& node) const {
    if (!Swaps(node) || !IsSwapped(node.inputs[0])) return std::nullopt;
    return rewriter_.ProducerOf(node.inputs[0]).inputs[0];
  }

  ValueId NewSwapped(ValueId value) {
    const Shape& shape = graph_.shape(value);
    const ValueId swapped = rewriter_.NewValue(value, {shape[0], shape[2], shape[1], shape[3]});
    for (Sbp& entry : graph_.values[swapped].layout.sbp) {
      if (entry.Splits(1) || entry.Splits(2)) entry.axis = 3 - entry.axis;
    }
    return swapped;
  }

  void DefineAsSwap(ValueId output, const Node& like, ValueId input) {
    rewriter_.Define(output, like, ops::kTranspose({.perm = SwappingPermutation()}), {input});
  }

  ValueId TimeMajor(ValueId value, const Node& reader) {
    if (IsSwapped(value)) return rewriter_.ProducerOf(value).inputs[0];
    const ValueId swapped = NewSwapped(value);
    DefineAsSwap(swapped, reader, value);
    return swapped;
  }

  // A reshard is how attention gets its operands under context parallelism.
  bool KeepsHeads(const Node& node) const {
    return node.Is(ops::kRotary) || (node.Is(ops::kReshard) && node.gradients.empty() &&
                                     graph_.layout(node.inputs[0]).placement == node.placement);
  }

  void MoveBeforeSwap(Node node) {
    const ValueId output = node.outputs[0];
    node.inputs[0] = TimeMajor(node.inputs[0], node);
    node.outputs[0] = NewSwapped(output);
    if (node.Is(ops::kRotary)) node.op.Edit<ops::Rotary>().time_major = true;
    rewriter_.Append(node);
    DefineAsSwap(output, node, node.outputs[0]);
  }

  // q, k and v start at input `first`, among `tensors` inputs that have heads.
  void RewriteAttention(Node node, int first, int tensors) {
    const std::span<ValueId> projections = std::span(node.inputs).subspan(first, 3);
    // A key-value cache, for one, would have to be transposed.
    if (!std::ranges::all_of(projections, [&](ValueId input) { return IsSwapped(input); })) {
      return rewriter_.Append(std::move(node));
    }
    for (ValueId& input : std::span(node.inputs).first(tensors)) input = TimeMajor(input, node);
    node.op.Edit<ops::Attention>().time_major = true;
    const bool backward = first > 0;
    const ValueIds originals(node.outputs.begin(), node.outputs.begin() + (backward ? 3 : 1));
    ValueIds results(originals.size());
    std::ranges::transform(originals, results.begin(),
                           [&](ValueId original) { return NewSwapped(original); });
    std::ranges::copy(results, node.outputs.begin());

    const bool packed = !node.op.As<ops::Attention>().dscores && Pack(projections, node);
    if (packed && backward) {
      node.outputs = {rewriter_.NewValue(results[0], graph_.shape(projections[0]))};
    }
    rewriter_.Append(node);
    int64_t start = 0;
    for (size_t index = 0; index < results.size(); ++index) {
      if (packed && backward) {
        rewriter_.Define(results[index], node,
                         ops::kSlice({.axis = kHeadsAxis,
                                      .start = start,
                                      .size = graph_.shape(results[index])[kHeadsAxis]}),
                         {node.outputs[0]});
        start += graph_.shape(results[index])[kHeadsAxis];
      }
      DefineAsSwap(originals[index], node, results[index]);
    }
  }

  // Where q, k and v are the parts of one tensor, all three inputs become that tensor.
  bool Pack(std::span<ValueId> projections, Node& node) {
    const std::optional<ValueId> whole = WholeOf(projections, kHeadsAxis);
    Shape shape = graph_.shape(projections[0]);
    if (!whole || graph_.shape(projections[2]).back() != shape.back()) return false;
    node.op.Edit<ops::Attention>().packed_heads = shape[kHeadsAxis];
    shape[kHeadsAxis] += 2 * graph_.shape(projections[1])[kHeadsAxis];
    const ValueId packed = rewriter_.NewValue(*whole, std::move(shape));
    rewriter_.DefineAsReshape(packed, node, *whole);
    std::ranges::fill(projections, packed);
    return true;
  }

  // The tensor that holds the same elements as the parts would, joined along `axis`.
  std::optional<ValueId> WholeOf(std::span<const ValueId> parts, int64_t axis) const {
    const auto outer = [&](ValueId value) { return std::span(graph_.shape(value)).first(axis); };
    const auto inner = [&](ValueId value, int64_t from) {
      return ElementCount(std::span(graph_.shape(value)).subspan(from));
    };
    std::optional<ValueId> whole;
    int64_t covered = 0;
    for (const ValueId part : parts) {
      const Node& slice = rewriter_.ProducerOf(rewriter_.BeneathViews(part));
      if (!slice.Is(ops::kSlice) || slice.op.As<ops::Slice>().axis != axis) return std::nullopt;
      const ValueId source = slice.inputs[0];
      if (source != whole.value_or(source) || graph_.layout(source) != graph_.layout(part) ||
          !std::ranges::equal(outer(source), outer(part)) ||
          slice.op.As<ops::Slice>().start * inner(source, axis + 1) != covered) {
        return std::nullopt;
      }
      whole = source;
      covered += inner(part, axis);
    }
    const auto cuts_rows = [&](const Sbp& entry) { return entry.is_split() && entry.axis >= axis; };
    if (!whole || covered != inner(*whole, axis) ||
        std::ranges::any_of(graph_.layout(*whole).sbp, cuts_rows)) {
      return std::nullopt;
    }
    return whole;
  }

  // The gradient of a tensor that was cut up is a sum of padded parts. These are the pads'
  // outputs in order, if `node` is such a sum and the parts fill it.
  ValueIds PaddedParts(const Node& node) const {
    constexpr size_t kMostParts = 8;
    if (!node.Is(ops::kAdd)) return {};
    const ValueId sum = node.outputs[0];
    ValueIds terms = node.inputs;
    for (size_t index = 0; index < terms.size();) {
      const ValueId term = terms[index];
      const Node& producer = rewriter_.ProducerOf(term);
      if (terms.size() > kMostParts || graph_.shape(term) != graph_.shape(sum) ||
          graph_.layout(term) != graph_.layout(sum)) {
        return {};
      }
      if (producer.Is(ops::kPad)) {
        ++index;
        continue;
      }
      if (!producer.Is(ops::kAdd)) return {};
      terms[index] = producer.inputs[0];
      terms.push_back(producer.inputs[1]);
    }
    const auto pad = [&](ValueId term) { return rewriter_.ProducerOf(term).op.As<ops::Pad>(); };
    std::ranges::stable_sort(terms, {}, [&](ValueId term) { return pad(term).before; });
    const int64_t axis = pad(terms[0]).axis;
    int64_t covered = 0;
    for (const ValueId term : terms) {
      if (pad(term).axis != axis || pad(term).before != covered) return {};
      covered += graph_.shape(rewriter_.ProducerOf(term).inputs[0])[axis];
    }
    return covered == graph_.shape(sum)[axis] ? terms : ValueIds();
  }

  void DefineAsJoined(const Node& sum, ValueIds parts) {
    const int64_t axis = rewriter_.ProducerOf(parts[0]).op.As<ops::Pad>().axis;
    for (ValueId& part : parts) part = rewriter_.ProducerOf(part).inputs[0];
    if (const std::optional<ValueId> whole = WholeOf(parts, axis)) {
      rewriter_.DefineAsReshape(sum.outputs[0], sum, *whole);
    } else {
      rewriter_.Define(sum.outputs[0], sum, ops::kConcat({.axis = axis}), std::move(parts));
    }
  }

  Graph& graph_;
  Rewriter rewriter_;
};

}  // namespace

bool ReadHeadsInPlace(Graph& graph) {
  if (!HasAny(graph, ops::kTranspose, ops::kPad)) return false;
  HeadsRewriter(graph).Run();
  return true;
}

}  // namespace troupe
