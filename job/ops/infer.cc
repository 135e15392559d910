#include "job/ops/infer.h"

namespace troupe {
namespace {

bool BroadcastInto(Shape& result, const Shape& other) {
  if (other.size() > result.size()) result.insert(result.begin(), other.size() - result.size(), 1);
  for (size_t axis = 0; axis < other.size(); ++axis) {
    int64_t& size = result[result.size() - other.size() + axis];
    if (size == 1) {
      size = other[axis];
    } else if (other[axis] != 1 && other[axis] != size) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::optional<Shape> BroadcastShapes(const Shape& a, const Shape& b) {
  Shape result = a;
  if (!BroadcastInto(result, b)) return std::nullopt;
  return result;
}

std::optional<Shape> BroadcastShapes(const InputTypes& inputs) {
  Shape result = inputs.shape(0);
  for (size_t index = 1; index < inputs.size(); ++index) {
    if (!BroadcastInto(result, inputs.shape(index))) return std::nullopt;
  }
  return result;
}

bool AllFloat(const InputTypes& inputs) {
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!IsFloat(inputs[index].dtype)) return false;
  }
  return true;
}

Inferred InferSame(const Op& /*op*/, const InputTypes& inputs) {
  for (size_t index = 1; index < inputs.size(); ++index) {
    if (!SameType(inputs[index], inputs[0])) return std::nullopt;
  }
  return One(inputs[0]);
}

Inferred InferBroadcast(const Op& /*op*/, const InputTypes& inputs) {
  for (size_t index = 1; index < inputs.size(); ++index) {
    if (!SameDType(inputs[index].dtype, inputs[0].dtype)) return std::nullopt;
  }
  std::optional<Shape> shape = BroadcastShapes(inputs);
  return shape ? One({inputs[0].dtype, *std::move(shape)}) : std::nullopt;
}

Inferred InferFloatBroadcast(const Op& op, const InputTypes& inputs) {
  return IsFloat(inputs[0].dtype) ? InferBroadcast(op, inputs) : std::nullopt;
}

}  // namespace troupe
