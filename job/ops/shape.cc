// Ops that rearrange elements without changing them.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

// Moving elements is linear in all the inputs together.
ShardingRule Rearranging(std::vector<Factor> factors, const Graph& graph, const Node& node) {
  std::vector<int> inputs(node.inputs.size());
  std::iota(inputs.begin(), inputs.end(), 0);
  return ForAnyDType({std::move(factors), {std::move(inputs)}}, graph, node);
}

ShardingRule AlongAxis(const Graph& graph, const Node& node) {
  return Rearranging(FactorsBeside(node.attributes.Integer("axis"), graph, node), graph, node);
}

absl::StatusOr<ValueId> BuildReshape(Builder& builder, Inputs inputs,
                                     const Attributes& attributes) {
  const Shape wanted = attributes.Integers("shape");
  Shape shape = wanted;
  const auto free = std::ranges::find(shape, -1);
  if (free != shape.end()) *free = 1;
  if (std::ranges::count(wanted, -1) > 1) {
    return Refusal("shape ", ToString(wanted), " has more than one -1");
  }
  TROUPE_RETURN_IF_ERROR(CheckShape(shape));
  const int64_t elements = ElementCount(builder.shape(inputs[0]));
  const int64_t known = ElementCount(shape);
  if (free != shape.end() && known > 0) *free = elements / known;
  if (ElementCount(shape) != elements || (free != shape.end() && known == 0)) {
    return Refusal("cannot reshape ", ToString(builder.shape(inputs[0])), " to ", ToString(wanted));
  }
  return builder.Reshape(inputs[0], std::move(shape));
}

// Two axes can be split together when the axes before each hold equally many elements.
ShardingRule ReshapeSharding(const Graph& graph, const Node& node) {
  const std::span<const int64_t> from = graph.shape(node.inputs[0]);
  const std::span<const int64_t> to = graph.shape(node.outputs[0]);
  std::vector<Factor> factors;
  for (int input = 0; input < from.size() && ElementCount(from) > 0; ++input) {
    for (int output = 0; output < to.size(); ++output) {
      if (ElementCount(from.first(input)) == ElementCount(to.first(output))) {
        factors.push_back({{input, output}});
      }
    }
  }
  return Rearranging(std::move(factors), graph, node);
}

absl::StatusOr<ValueId> BuildTranspose(Builder& builder, Inputs inputs,
                                       const Attributes& attributes) {
  const Shape& shape = builder.shape(inputs[0]);
  Shape permutation = attributes.Integers("perm");
  for (int64_t& axis : permutation) {
    TROUPE_ASSIGN_OR_RETURN(axis, ResolveAxis(axis, shape));
  }
  Shape sorted = permutation;
  std::ranges::sort(sorted);
  if (sorted.size() != shape.size() || std::ranges::adjacent_find(sorted) != sorted.end()) {
    return Refusal("perm ", ToString(attributes.Integers("perm")), " must name each axis of ",
                   ToString(shape), " once");
  }
  return builder.Transpose(inputs[0], permutation);
}

ShardingRule TransposeSharding(const Graph& graph, const Node& node) {
  const std::string input = AxisLabels(graph.shape(node.inputs[0]).size());
  std::string output;
  for (const int64_t axis : node.attributes.Integers("perm")) output += input[axis];
  return Rearranging(FactorsOf({input, output}), graph, node);
}

void TransposeGradient(Backward& back) {
  const Shape permutation = back.attributes().Integers("perm");
  Shape inverse(permutation.size());
  for (int axis = 0; axis < permutation.size(); ++axis) inverse[permutation[axis]] = axis;
  back.Give(0, back.Transpose(back.output_gradient(), inverse));
}

absl::StatusOr<ValueId> BuildSlice(Builder& builder, Inputs inputs, const Attributes& attributes) {
  const TensorType& type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, ResolveAxis(attributes.Integer("axis"), type.shape));
  const int64_t size = type.shape[axis];
  const auto position = [&](std::string_view name) {
    return attributes.Integer(name) + (attributes.Integer(name) < 0 ? size : 0);
  };
  const int64_t start = position("start");
  const int64_t stop = position("stop");
  if (start < 0 || stop < start || stop > size) {
    return Refusal("cannot take ", attributes.Integer("start"), " to ", attributes.Integer("stop"),
                   " along axis ", axis, " of ", ToString(type.shape));
  }
  return builder.Slice(inputs[0], axis, start, stop - start);
}

absl::StatusOr<ValueId> BuildConcat(Builder& builder, Inputs inputs, const Attributes& attributes) {
  TensorType type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(attributes, type.shape));
  for (const ValueId input : inputs.subspan(1)) {
    Shape others = builder.shape(input);
    if (others.size() == type.shape.size()) others[axis] = type.shape[axis];
    if (others != type.shape || builder.type(input).dtype != type.dtype) {
      return Refusal("cannot join ", Describe(builder, inputs[0]), " and ",
                     Describe(builder, input), " along axis ", axis);
    }
    type.shape[axis] += builder.shape(input)[axis];
    TROUPE_RETURN_IF_ERROR(CheckShape(type.shape));
  }
  return builder.Emit("concat", {inputs.begin(), inputs.end()}, {std::move(type)},
                      {{"axis", axis}});
}

void ConcatGradient(Backward& back) {
  const int64_t axis = back.attributes().Integer("axis");
  int64_t start = 0;
  for (int index = 0; index < back.forward().inputs.size(); ++index) {
    const int64_t size = back.shape(back.input(index))[axis];
    if (back.Wants(index)) back.Give(index, back.Slice(back.output_gradient(), axis, start, size));
    start += size;
  }
}

absl::StatusOr<ValueId> BuildPad(Builder& builder, Inputs inputs, const Attributes& attributes) {
  const TensorType& type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(attributes, type.shape));
  const int64_t before = attributes.Integer("before");
  const int64_t after = attributes.Integer("after");
  const double value = attributes.Real("value");
  if (before < 0 || after < 0) {
    return Refusal("before and after must be 0 or more, not ", before, " and ", after,
                   "; slice removes elements");
  }
  TROUPE_RETURN_IF_ERROR(CheckConstant(type.dtype, value));
  const auto with_size = [&](int64_t size) {
    TensorType resized = type;
    resized.shape[axis] = size;
    return resized;
  };
  TROUPE_RETURN_IF_ERROR(CheckShape(with_size(std::max(before, after)).shape));
  const TensorType padded = with_size(before + type.shape[axis] + after);
  if (value == 0 && !std::signbit(value)) {
    return builder.Emit("pad", {inputs[0]}, {padded}, {{"axis", axis}, {"start", before}});
  }
  std::vector<ValueId> parts;
  if (before > 0) parts.push_back(builder.Constant(with_size(before), value));
  parts.push_back(inputs[0]);
  if (after > 0) parts.push_back(builder.Constant(with_size(after), value));
  return builder.Emit("concat", std::move(parts), {padded}, {{"axis", axis}});
}

void PadGradient(Backward& back) {
  const int64_t axis = back.attributes().Integer("axis");
  back.Give(0, back.Slice(back.output_gradient(), axis, back.attributes().Integer("start"),
                          back.shape(back.input(0))[axis]));
}

absl::StatusOr<ValueId> BuildExpand(Builder& builder, Inputs inputs, const Attributes& attributes) {
  const TensorType& type = builder.type(inputs[0]);
  Shape shape = attributes.Integers("shape");
  const auto refuse = [&](std::string_view why) {
    return Refusal("cannot expand ", ToString(type.shape), " to ",
                   ToString(attributes.Integers("shape")), ": ", why);
  };
  if (shape.size() < type.shape.size()) return refuse("that has fewer axes");
  const size_t added = shape.size() - type.shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axis < added) {
      if (shape[axis] == -1) return refuse("a new axis has no size to keep");
    } else if (const int64_t size = type.shape[axis - added]; shape[axis] == -1) {
      shape[axis] = size;
    } else if (size != 1 && size != shape[axis]) {
      return refuse("only a size of 1 can change");
    }
  }
  return builder.Emit("expand", {inputs[0]}, {{type.dtype, std::move(shape)}});
}

}  // namespace

std::vector<OpDefinition> ShapeOps() {
  constexpr int kMostJoined = 4096;
  std::vector<OpDefinition> ops = {
      {.name = "reshape",
       .build = BuildReshape,
       .sharding = ReshapeSharding,
       .gradient =
           [](Backward& back) {
             back.Give(0, back.Reshape(back.output_gradient(), back.shape(back.input(0))));
           },
       .storage = OpDefinition::Storage::kView},
      {.name = "transpose",
       .build = BuildTranspose,
       .sharding = TransposeSharding,
       .gradient = TransposeGradient},
      {.name = "slice",
       .build = BuildSlice,
       .sharding = AlongAxis,
       .gradient =
           [](Backward& back) {
             back.Give(0, back.Emit("pad", {back.output_gradient()}, {back.type(back.input(0))},
                                    back.attributes()));
           }},
      {.name = "concat",
       .most_inputs = kMostJoined,
       .build = BuildConcat,
       .sharding = AlongAxis,
       .gradient = ConcatGradient},
      {.name = "pad", .build = BuildPad, .sharding = AlongAxis, .gradient = PadGradient},
      {.name = "expand",
       .build = BuildExpand,
       .sharding =
           [](const Graph& graph, const Node& node) {
             return Rearranging(ElementwiseFactors(graph, node), graph, node);
           },
       .gradient =
           [](Backward& back) {
             back.Give(0, back.SumTo(back.output_gradient(), back.shape(back.input(0))));
           }},
      {.name = "take_micro_batch", .sharding = AlongAxis},
      {.name = "collect_micro_batches", .sharding = AlongAxis},
  };
  for (OpDefinition& op : ops) op.widths = "s>s";
  return ops;
}

}  // namespace troupe
