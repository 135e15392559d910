// What op definitions share: checks of their inputs, and common sharding rules.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/status.h"
#include "job/graph/graph.h"
#include "job/ops/builder.h"

namespace troupe {

// Refuses more axes or elements than any index arithmetic is safe for, and negative sizes.
absl::Status CheckShape(const Shape& shape);
// Also refuses a dtype that no kernel takes.
absl::Status CheckType(const TensorType& type);
// Refuses a value that the dtype cannot hold.
absl::Status CheckConstant(DType dtype, double value);

absl::Status RequireFloat(const Builder& builder, std::span<const ValueId> inputs);
absl::Status RequireNumber(const Builder& builder, ValueId input);
absl::Status RequireInteger(const Builder& builder, ValueId input);
absl::Status RequireBool(const Builder& builder, ValueId input);
// The two have one dtype, and their shapes broadcast.
absl::Status RequireMatching(const Builder& builder, ValueId a, ValueId b);
absl::Status RequireAxes(const Builder& builder, ValueId input, size_t least);
// A probability below 1.
absl::Status RequireRate(std::string_view name, double rate);

// As in "'x' (F32 [2, 3])".
std::string Describe(const Builder& builder, ValueId value);

// Counts a negative axis from the end.
absl::StatusOr<int64_t> ResolveAxis(int64_t axis, const Shape& shape);
// The field `axis` of a job's message, which must be set.
template <typename Message>
absl::StatusOr<int64_t> RequiredAxis(const Message& message, const Shape& shape) {
  if (!message.has_axis()) return Refusal("needs an axis, as in { axis: -1 }");
  return ResolveAxis(message.axis(), shape);
}
// A repeated field of a job's message.
template <typename Repeated>
Shape ShapeFrom(const Repeated& field) {
  return {field.begin(), field.end()};
}

// NumPy's rule.
absl::StatusOr<Shape> Broadcast(const Shape& a, const Shape& b);

// The labels of an operand that is broadcast to `whole`, whose own are AxisLabels.
std::string BroadcastLabels(std::span<const int64_t> operand, std::span<const int64_t> whole);

// Every axis can be split, and the inputs broadcast to the first output's shape.
std::vector<Factor> ElementwiseFactors(const Graph& graph, const Node& node);
// All operands have the same axes, of which any but `axis` can be split.
std::vector<Factor> FactorsBeside(int64_t axis, const Graph& graph, const Node& node);

// `rule` for a node of any dtype: a BOOL tensor is never a partial sum.
ShardingRule ForAnyDType(ShardingRule rule, const Graph& graph, const Node& node);

}  // namespace troupe
