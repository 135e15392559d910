#include "job/ops/checks.h"

#include <algorithm>
#include <cmath>

#include "job/ops/infer.h"

namespace troupe {

absl::Status CheckShape(const Shape& shape) {
  constexpr int kElementBits = 48;
  if (shape.size() > kMaxAxes) {
    return Refusal("shape ", ToString(shape), " has more than ", kMaxAxes, " axes");
  }
  double elements = 1;
  for (const int64_t size : shape) {
    if (size < 0) return Refusal("shape ", ToString(shape), " has a negative size");
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (elements > static_cast<double>(int64_t{1} << kElementBits)) {
    return Refusal("shape ", ToString(shape), " has more than 2^", kElementBits, " elements");
  }
  return absl::OkStatus();
}

absl::Status CheckType(const TensorType& type) {
  if (type.dtype == DType::kBF16) {
    return Refusal("only a frozen variable can be BF16; to compute in it, set train's precision");
  }
  return CheckShape(type.shape);
}

absl::Status CheckConstant(DType dtype, double value) {
  const double limit = dtype == DType::kI32 ? 0x1p31 : 0x1p63;
  if (IsInteger(dtype) && !(value == std::trunc(value) && value >= -limit && value < limit)) {
    return Refusal(value, " is not an ", NameOf(dtype), " value");
  }
  return absl::OkStatus();
}

std::string Describe(const Builder& builder, ValueId value) {
  return absl::StrCat("'", builder.graph().values[value].name, "' (",
                      NameOf(builder.type(value).dtype), " ", ToString(builder.shape(value)), ")");
}

absl::Status RequireFloat(const Builder& builder, std::span<const ValueId> inputs) {
  for (const ValueId input : inputs) {
    if (!IsFloat(builder.type(input).dtype)) {
      return Refusal(Describe(builder, input), " must be F32; cast it first");
    }
  }
  return absl::OkStatus();
}

absl::Status RequireNumber(const Builder& builder, ValueId input) {
  if (builder.type(input).dtype != DType::kBool) return absl::OkStatus();
  return Refusal(Describe(builder, input), " must be a number; cast it first");
}

absl::Status RequireInteger(const Builder& builder, ValueId input) {
  if (IsInteger(builder.type(input).dtype)) return absl::OkStatus();
  return Refusal(Describe(builder, input), " must be I32 or I64");
}

absl::Status RequireBool(const Builder& builder, ValueId input) {
  if (builder.type(input).dtype == DType::kBool) return absl::OkStatus();
  return Refusal(Describe(builder, input), " must be BOOL; cast it first");
}

absl::Status RequireMatching(const Builder& builder, ValueId a, ValueId b) {
  if (builder.type(a).dtype != builder.type(b).dtype) {
    return Refusal(Describe(builder, a), " and ", Describe(builder, b),
                   " must have one dtype; cast one of them");
  }
  return Broadcast(builder.shape(a), builder.shape(b)).status();
}

absl::Status RequireAxes(const Builder& builder, ValueId input, size_t least) {
  if (builder.shape(input).size() >= least) return absl::OkStatus();
  return Refusal(Describe(builder, input), " must have at least ", least,
                 least == 1 ? " axis" : " axes");
}

absl::Status RequireRate(std::string_view name, double rate) {
  if (rate >= 0 && rate < 1) return absl::OkStatus();
  return Refusal(name, " must be at least 0 and below 1, not ", rate);
}

absl::StatusOr<int64_t> ResolveAxis(int64_t axis, const Shape& shape) {
  const auto axes = static_cast<int64_t>(shape.size());
  if (axis < -axes || axis >= axes) {
    return Refusal("shape ", ToString(shape), " has no axis ", axis);
  }
  return axis < 0 ? axis + axes : axis;
}

absl::StatusOr<Shape> Broadcast(const Shape& a, const Shape& b) {
  if (std::optional<Shape> result = BroadcastShapes(a, b)) return *std::move(result);
  return Refusal("cannot broadcast ", ToString(a), " with ", ToString(b));
}

std::string BroadcastLabels(std::span<const int64_t> operand, std::span<const int64_t> whole) {
  const size_t extra = whole.size() - operand.size();
  std::string labels = AxisLabels(whole.size()).substr(extra);
  for (size_t axis = 0; axis < operand.size(); ++axis) {
    if (operand[axis] != whole[extra + axis]) labels[axis] = '_';
  }
  return labels;
}

std::vector<Factor> ElementwiseFactors(const Graph& graph, const Node& node) {
  std::vector<std::string> labels;
  for (const Shape* shape : graph.ShapesOf(node).shapes) {
    labels.push_back(BroadcastLabels(*shape, graph.shape(node.outputs[0])));
  }
  return FactorsOf(labels);
}

std::vector<Factor> FactorsBeside(int64_t axis, const Graph& graph, const Node& node) {
  std::string labels = AxisLabels(graph.shape(node.outputs[0]).size());
  labels[axis] = '_';
  return FactorsOf(std::vector<std::string>(node.inputs.size() + node.outputs.size(), labels));
}

ShardingRule ForAnyDType(ShardingRule rule, const Graph& graph, const Node& node) {
  if (graph.type(node.outputs[0]).dtype == DType::kBool) rule.linear_in.clear();
  return rule;
}

}  // namespace troupe
