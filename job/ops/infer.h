// What the ops' rules for their output types share.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "job/ops/op_definition.h"

namespace troupe {

// Of a sum of floats over all axes but the last, which stay with size 1.
inline TensorType ColumnSumsOf(const Shape& shape) {
  TensorType sums = {DType::kF32, Shape(shape.size(), 1)};
  sums.shape.back() = shape.back();
  return sums;
}

// NumPy's rule. Unset if the shapes do not broadcast.
std::optional<Shape> BroadcastShapes(const Shape& a, const Shape& b);
// The shape that all the inputs broadcast to.
std::optional<Shape> BroadcastShapes(const InputTypes& inputs);

// BF16 is only a way to store an F32 tensor, so these treat the two alike.
inline bool SameDType(DType a, DType b) { return a == b || (IsFloat(a) && IsFloat(b)); }
inline bool SameType(const TensorType& a, const TensorType& b) {
  return SameDType(a.dtype, b.dtype) && a.shape == b.shape;
}
inline bool IsFloats(const TensorType& type, const Shape& shape) {
  return IsFloat(type.dtype) && type.shape == shape;
}
bool AllFloat(const InputTypes& inputs);

inline bool HasAxis(const Shape& shape, int64_t axis) {
  return axis >= 0 && axis < std::ssize(shape);
}
inline TensorType WithSize(TensorType type, int64_t axis, int64_t size) {
  type.shape[axis] = size;
  return type;
}
// The shape must have an axis.
inline Shape WithoutLastAxis(const Shape& shape) { return {shape.begin(), shape.end() - 1}; }

// One output. A braced list would copy its shape.
inline Inferred One(TensorType type) {
  OutputTypes types;
  types.push_back(std::move(type));
  return types;
}
inline Inferred OneIf(bool valid, TensorType type) {
  return valid ? One(std::move(type)) : std::nullopt;
}

// Whole rules. In the first, all inputs and the one output have the same type. In the second, the
// inputs have one dtype and broadcast. The third is the second for floats only.
Inferred InferSame(const Op& op, const InputTypes& inputs);
Inferred InferBroadcast(const Op& op, const InputTypes& inputs);
Inferred InferFloatBroadcast(const Op& op, const InputTypes& inputs);

}  // namespace troupe
