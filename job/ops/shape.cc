// Ops that rearrange elements without changing them.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "job/kinds/movement.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/infer.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

using Inputs = std::span<const ValueId>;

constexpr int kMostParts = 4096;  // Of a concat or a split.

// Moving elements is linear in all the inputs together.
ShardingRule Rearranging(std::vector<Factor> factors, const Graph& graph, const Node& node) {
  std::vector<int> inputs(node.inputs.size());
  std::iota(inputs.begin(), inputs.end(), 0);
  return ForAnyDType({std::move(factors), {std::move(inputs)}}, graph, node);
}

template <typename Attributes>
void MoveAxis(Op& op) {
  int64_t& axis = op.Edit<Attributes>().axis;
  axis = kChannelsLastAxis[axis];
}

void ResizeToOutput(Op& op, const OperandShapes& operands) {
  op.Edit<ops::ToShape>().shape = *operands.shapes[1];
}

template <typename Attributes>
ShardingRule AlongAxis(const Graph& graph, const Node& node) {
  return Rearranging(FactorsBeside(node.op.As<Attributes>().axis, graph, node), graph, node);
}

absl::StatusOr<ValueId> BuildReshape(Builder& builder, Inputs inputs, const proto::Op& op) {
  const Shape wanted = ShapeFrom(op.reshape().shape());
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

Inferred InferReshape(const Op& op, const InputTypes& inputs) {
  const Shape& shape = op.As<ops::ToShape>().shape;
  return OneIf(ElementCount(shape) == ElementCount(inputs.shape(0)), {inputs[0].dtype, shape});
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

absl::StatusOr<ValueId> BuildTranspose(Builder& builder, Inputs inputs, const proto::Op& op) {
  const Shape& shape = builder.shape(inputs[0]);
  Shape permutation = ShapeFrom(op.transpose().perm());
  for (int64_t& axis : permutation) {
    TROUPE_ASSIGN_OR_RETURN(axis, ResolveAxis(axis, shape));
  }
  Shape sorted = permutation;
  std::ranges::sort(sorted);
  if (sorted.size() != shape.size() || std::ranges::adjacent_find(sorted) != sorted.end()) {
    return Refusal("perm ", ToString(ShapeFrom(op.transpose().perm())), " must name each axis of ",
                   ToString(shape), " once");
  }
  return builder.Transpose(inputs[0], permutation);
}

Inferred InferTranspose(const Op& op, const InputTypes& inputs) {
  const Shape& permutation = op.As<ops::Transpose>().perm;
  Shape shape;
  shape.reserve(permutation.size());
  for (const int64_t axis : permutation) {
    if (!HasAxis(inputs.shape(0), axis) || std::ranges::count(permutation, axis) > 1)
      return std::nullopt;
    shape.push_back(inputs.shape(0)[axis]);
  }
  return OneIf(permutation.size() == inputs.shape(0).size(), {inputs[0].dtype, std::move(shape)});
}

ShardingRule TransposeSharding(const Graph& graph, const Node& node) {
  const std::string input = AxisLabels(graph.shape(node.inputs[0]).size());
  std::string output;
  for (const int64_t axis : node.op.As<ops::Transpose>().perm) output += input[axis];
  return Rearranging(FactorsOf({input, output}), graph, node);
}

void TransposeGradient(Backward& back) {
  const Shape permutation = back.attributes<ops::Transpose>().perm;
  Shape inverse(permutation.size());
  for (int axis = 0; axis < permutation.size(); ++axis) inverse[permutation[axis]] = axis;
  back.Give(0, back.Transpose(back.output_gradient(), inverse));
}

absl::StatusOr<ValueId> BuildSlice(Builder& builder, Inputs inputs, const proto::Op& op) {
  const TensorType& type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, ResolveAxis(op.slice().axis(), type.shape));
  const int64_t size = type.shape[axis];
  const auto position = [&](int64_t written) { return written < 0 ? written + size : written; };
  const int64_t start = position(op.slice().start());
  const int64_t stop = position(op.slice().stop());
  if (start < 0 || stop < start || stop > size) {
    return Refusal("cannot take ", op.slice().start(), " to ", op.slice().stop(), " along axis ",
                   axis, " of ", ToString(type.shape));
  }
  return builder.Slice(inputs[0], axis, start, stop - start);
}

Inferred InferSlice(const Op& op, const InputTypes& inputs) {
  const auto [axis, start, size] = op.As<ops::Slice>();
  if (!HasAxis(inputs.shape(0), axis) || start < 0 || size < 0) return std::nullopt;
  return OneIf(start + size <= inputs.shape(0)[axis], WithSize(inputs[0], axis, size));
}

void SliceGradient(Backward& back) {
  const auto [axis, start, size] = back.attributes<ops::Slice>();
  const int64_t after = back.shape(back.input(0))[axis] - start - size;
  back.Give(0, back.Emit(ops::kPad({axis, start, after}), {back.output_gradient()}));
}

absl::StatusOr<ValueId> BuildSplit(Builder& builder, Inputs inputs, const proto::Op& op) {
  const Shape& shape = builder.shape(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(op.split(), shape));
  const Shape sizes = ShapeFrom(op.split().sizes());
  if (sizes.empty() || sizes.size() > kMostParts)
    return Refusal("needs 1 to ", kMostParts, " sizes, but has ", sizes.size());
  const auto fits = [&](int64_t size) { return size >= 0 && size <= shape[axis]; };
  if (!std::ranges::all_of(sizes, fits) || std::reduce(sizes.begin(), sizes.end()) != shape[axis]) {
    return Refusal("sizes ", ToString(sizes), " must add up to ", shape[axis], ", axis ", axis,
                   " of ", Describe(builder, inputs[0]));
  }
  return builder.Emit(ops::kSplit({axis, sizes}), {inputs[0]});
}

Inferred InferSplit(const Op& op, const InputTypes& inputs) {
  const auto& [axis, sizes] = op.As<ops::Split>();
  if (!HasAxis(inputs.shape(0), axis) ||
      std::reduce(sizes.begin(), sizes.end()) != inputs.shape(0)[axis])
    return std::nullopt;
  OutputTypes parts;
  for (const int64_t size : sizes) parts.push_back(WithSize(inputs[0], axis, size));
  return parts;
}

ValueIds ExpandSplit(Builder& builder, const Node& node) {
  const auto& [axis, sizes] = node.op.As<ops::Split>();
  ValueIds parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    parts.push_back(builder.Slice(node.inputs[0], axis, start, size));
    start += size;
  }
  return parts;
}

void SplitGradient(Backward& back) {
  const auto& [axis, sizes] = back.attributes<ops::Split>();
  ValueIds parts;
  for (int part = 0; part < sizes.size(); ++part) parts.push_back(back.output_gradient(part));
  back.Give(0, back.Emit(ops::kConcat({axis}), std::move(parts)));
}

absl::StatusOr<ValueId> BuildConcat(Builder& builder, Inputs inputs, const proto::Op& op) {
  TensorType type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(op.concat(), type.shape));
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
  return builder.Emit(ops::kConcat({axis}), {inputs.begin(), inputs.end()});
}

Inferred InferConcat(const Op& op, const InputTypes& inputs) {
  const int64_t axis = op.As<ops::Axis>().axis;
  TensorType type = inputs[0];
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!HasAxis(inputs.shape(index), axis) ||
        !SameType(WithSize(inputs[index], axis, type.shape[axis]), type))
      return std::nullopt;
    if (index > 0) type.shape[axis] += inputs.shape(index)[axis];
  }
  return One(std::move(type));
}

void ConcatGradient(Backward& back) {
  const int64_t axis = back.attributes<ops::Axis>().axis;
  int64_t start = 0;
  for (int index = 0; index < back.forward().inputs.size(); ++index) {
    const int64_t size = back.shape(back.input(index))[axis];
    if (back.Wants(index)) back.Give(index, back.Slice(back.output_gradient(), axis, start, size));
    start += size;
  }
}

absl::StatusOr<ValueId> BuildPad(Builder& builder, Inputs inputs, const proto::Op& op) {
  const TensorType& type = builder.type(inputs[0]);
  TROUPE_ASSIGN_OR_RETURN(const int64_t axis, RequiredAxis(op.pad(), type.shape));
  const int64_t before = op.pad().before();
  const int64_t after = op.pad().after();
  const double value = op.pad().value();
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

  if (value == 0 && !std::signbit(value)) {
    return builder.Emit(ops::kPad({axis, before, after}), {inputs[0]});
  }
  ValueIds parts;
  if (before > 0) parts.push_back(builder.Constant(with_size(before), value));
  parts.push_back(inputs[0]);
  if (after > 0) parts.push_back(builder.Constant(with_size(after), value));
  return builder.Emit(ops::kConcat({axis}), std::move(parts));
}

Inferred InferPad(const Op& op, const InputTypes& inputs) {
  const auto [axis, before, after] = op.As<ops::Pad>();
  if (!HasAxis(inputs.shape(0), axis) || before < 0 || after < 0) return std::nullopt;
  return One(WithSize(inputs[0], axis, before + inputs.shape(0)[axis] + after));
}

void PadGradient(Backward& back) {
  const int64_t axis = back.attributes<ops::Pad>().axis;
  back.Give(0, back.Slice(back.output_gradient(), axis, back.attributes<ops::Pad>().before,
                          back.shape(back.input(0))[axis]));
}

absl::StatusOr<ValueId> BuildExpand(Builder& builder, Inputs inputs, const proto::Op& op) {
  const TensorType& type = builder.type(inputs[0]);
  Shape shape = ShapeFrom(op.expand().shape());
  const auto refuse = [&](std::string_view why) {
    return Refusal("cannot expand ", ToString(type.shape), " to ",
                   ToString(ShapeFrom(op.expand().shape())), ": ", why);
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
  TROUPE_RETURN_IF_ERROR(CheckShape(shape));
  return builder.Emit(ops::kExpand({std::move(shape)}), {inputs[0]});
}

Inferred InferExpand(const Op& op, const InputTypes& inputs) {
  const Shape& shape = op.As<ops::ToShape>().shape;
  return OneIf(BroadcastShapes(inputs.shape(0), shape) == shape, {inputs[0].dtype, shape});
}

Inferred InferMicroBatches(const Op& op, const InputTypes& inputs) {
  const auto [axis, count, span] = op.As<ops::MicroBatches>();
  if (!HasAxis(inputs.shape(0), axis)) return std::nullopt;
  const int64_t size = inputs.shape(0)[axis];
  if (op.Is(ops::kCollectMicroBatches)) return One(WithSize(inputs[0], axis, size * count));
  return OneIf(size % count == 0, WithSize(inputs[0], axis, size / count * span));
}

}  // namespace

void DefineShapeOps(OpTable& table) {
  using enum Precision;

  table.Define(proto::Op::kReshape, {.build = BuildReshape, .is_view = true});
  table.Define(proto::Op::kTranspose, {.build = BuildTranspose});
  table.Define(proto::Op::kSlice, {.build = BuildSlice});
  table.Define(proto::Op::kSplit, {.build = BuildSplit, .outputs = [](const proto::Op& op) {
                                     return std::max(op.split().sizes_size(), 1);
                                   }});
  table.Define(proto::Op::kConcat, {1, kMostParts, BuildConcat});
  table.Define(proto::Op::kPad, {.build = BuildPad});
  table.Define(proto::Op::kExpand, {.build = BuildExpand});

  const auto define = [&](auto kind, OpDefinition definition) {
    definition.precisions = {{kSame}, {kSame}};
    table.Define(kind, std::move(definition));
  };
  define(ops::kReshape,
         {.infer = InferReshape,
          .resize = ResizeToOutput,
          .sharding = ReshapeSharding,
          .gradient =
              [](Backward& back) {
                back.Give(0, back.Reshape(back.output_gradient(), back.shape(back.input(0))));
              },
          .storage = OpDefinition::Storage::kView});
  define(ops::kTranspose,
         {.infer = InferTranspose, .sharding = TransposeSharding, .gradient = TransposeGradient});
  define(ops::kSlice, {.infer = InferSlice,
                       .sharding = AlongAxis<ops::Slice>,
                       .gradient = SliceGradient,
                       .to_channels_last = MoveAxis<ops::Slice>});
  define(ops::kSplit, {.infer = InferSplit,
                       .sharding = AlongAxis<ops::Split>,
                       .expand = ExpandSplit,
                       .gradient = SplitGradient,
                       .all_outputs_differentiable = true});
  define(ops::kConcat, {.variadic = true,
                        .infer = InferConcat,
                        .sharding = AlongAxis<ops::Axis>,
                        .gradient = ConcatGradient,
                        .to_channels_last = MoveAxis<ops::Axis>});
  define(ops::kPad, {.infer = InferPad,
                     .sharding = AlongAxis<ops::Pad>,
                     .gradient = PadGradient,
                     .to_channels_last = MoveAxis<ops::Pad>});
  define(ops::kExpand, {.infer = InferExpand,
                        .resize = ResizeToOutput,
                        .sharding =
                            [](const Graph& graph, const Node& node) {
                              return Rearranging(ElementwiseFactors(graph, node), graph, node);
                            },
                        .gradient =
                            [](Backward& back) {
                              back.Give(
                                  0, back.SumTo(back.output_gradient(), back.shape(back.input(0))));
                            },
                        .to_channels_last =
                            [](Op& op) {
                              Shape& shape = op.Edit<ops::ToShape>().shape;
                              std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
                            }});
  for (const auto kind : {ops::kTakeMicroBatch, ops::kCollectMicroBatches}) {
    define(kind, {.infer = InferMicroBatches,
                  .sharding = AlongAxis<ops::MicroBatches>,
                  .reads_step = Always});
  }
  // Only lowering makes it, so it needs no rules.
  table.Define(ops::kCopyBoxes, {});
}

}  // namespace troupe
