#include "job/ops/builder.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "job/ops/checks.h"
#include "job/ops/registry.h"

namespace troupe {

uint64_t RandomKeyOf(uint64_t seed, std::string_view name) {
  return XXH64(name.data(), name.size(), seed);
}

int64_t Builder::RandomKey() const {
  return std::bit_cast<int64_t>(RandomKeyOf(context_.seed, graph_.origins[context_.origin].name));
}

ValueId Builder::Emit(std::string_view kind, std::vector<ValueId> inputs,
                      std::vector<TensorType> outputs, Attributes attributes) {
  Node node{.op = FindOp(kind),
            .attributes = std::move(attributes),
            .inputs = std::move(inputs),
            .placement = context_.placement,
            .origin = context_.origin,
            .role = context_.role,
            .recompute = context_.recompute};
  const std::string name =
      absl::StrCat(graph_.origins[context_.origin].name,
                   context_.role == Role::kBackward ? "/backward/" : "/", kind);
  for (TensorType& type : outputs) {
    node.outputs.push_back(graph_.AddValue({name, std::move(type), {context_.placement}}));
  }
  graph_.nodes.push_back(std::move(node));
  return outputs.empty() ? kNoValue : last_node().outputs[0];
}

ValueId Builder::Map(std::string_view kind, std::vector<ValueId> inputs, Attributes attributes) {
  TensorType output = type(inputs[0]);
  return Emit(kind, std::move(inputs), {std::move(output)}, std::move(attributes));
}

ValueId Builder::Binary(std::string_view kind, ValueId a, ValueId b) {
  const bool compares = kind == "less" || kind == "equal";
  return Emit(kind, {a, b},
              {{compares ? DType::kBool : type(a).dtype, *Broadcast(shape(a), shape(b))}});
}

ValueId Builder::Where(ValueId condition, ValueId a, ValueId b) {
  return Emit("where", {condition, a, b},
              {{type(a).dtype, *Broadcast(shape(condition), *Broadcast(shape(a), shape(b)))}});
}

ValueId Builder::Constant(TensorType type, double value) {
  return Emit("constant", {}, {std::move(type)}, {{"value", value}});
}

ValueId Builder::Scale(ValueId x, double factor) { return Map("scale", {x}, {{"factor", factor}}); }

ValueId Builder::Cast(ValueId x, DType dtype) {
  return Emit(dtype == type(x).dtype ? "identity" : "cast", {x}, {{dtype, shape(x)}});
}

ValueId Builder::Reshape(ValueId x, Shape shape) {
  return Emit("reshape", {x}, {{type(x).dtype, std::move(shape)}});
}

ValueId Builder::Transpose(ValueId x, const Shape& permutation) {
  TensorType output = type(x);
  for (size_t axis = 0; axis < permutation.size(); ++axis) {
    output.shape[axis] = shape(x)[permutation[axis]];
  }
  return Emit("transpose", {x}, {std::move(output)}, {{"perm", permutation}});
}

ValueId Builder::Slice(ValueId x, int64_t axis, int64_t start, int64_t size) {
  TensorType output = type(x);
  output.shape[axis] = size;
  return Emit("slice", {x}, {std::move(output)}, {{"axis", axis}, {"start", start}});
}

ValueId Builder::Reduce(std::string_view kind, ValueId x, const Shape& axes) {
  TensorType output = type(x);
  for (const int64_t axis : axes) output.shape[axis] = 1;
  return Emit(kind, {x}, {std::move(output)}, {{"axes", axes}});
}

ValueId Builder::SumTo(ValueId x, const Shape& shape) {
  const Shape& from = this->shape(x);
  const auto extra = static_cast<int64_t>(from.size() - shape.size());
  Shape axes;
  for (int64_t axis = 0; axis < from.size(); ++axis) {
    if (axis < extra || shape[axis - extra] != from[axis]) axes.push_back(axis);
  }
  if (!axes.empty()) x = Reduce("sum", x, axes);
  return extra == 0 ? x : Reshape(x, shape);
}

ValueId Builder::Reshard(ValueId x, const Layout& layout, std::string cause) {
  if (graph_.layout(x) == layout) return x;
  const ValueId moved = Placed(Map("reshard", {x}), layout);
  graph_.values[moved].name = graph_.values[x].name;
  graph_.values[moved].per_micro_batch = graph_.values[x].per_micro_batch;
  last_node().per_micro_batch = graph_.values[x].per_micro_batch;
  last_node().cause = std::move(cause);
  return moved;
}

ValueId Builder::Placed(ValueId first_output, const Layout& layout) {
  last_node().placement = layout.placement;
  for (const ValueId output : last_node().outputs) graph_.values[output].layout = layout;
  return first_output;
}

}  // namespace troupe
