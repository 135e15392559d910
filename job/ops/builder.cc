#include "job/ops/builder.h"

#include <xxhash.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "job/graph/loop.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/reductions.h"
#include "job/kinds/step.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"
#include "job/ops/serialize.h"

namespace troupe {

uint64_t RandomKeyOf(uint64_t seed, std::string_view name) {
  return XXH64(name.data(), name.size(), seed);
}

ops::Random Builder::Random() const {
  return {RandomKeyOf(context_.seed, graph_.origins[context_.origin].name)};
}

ValueId Builder::Emit(Op op, ValueIds inputs) {
  Inferred types = InferTypes(op, {graph_, inputs});
  if (!types) {
    // The caller goes on to use the outputs, so there is nothing sound to return.
    std::string message = absl::StrCat(ToString(op), " cannot take");
    for (const ValueId input : inputs) absl::StrAppend(&message, " ", Describe(*this, input));
    std::fprintf(stderr, "troupe: compiler bug: %s\n", message.c_str());
    std::abort();
  }
  return Append(std::move(op), std::move(inputs), *std::move(types));
}

ValueId Builder::EmitLoop(Loop loop, ValueIds inputs) {
  std::vector<TensorType> types = loop.ResultTypes(graph_, inputs);
  const ValueId first = Append(ops::kWhileLoop, std::move(inputs), std::move(types));
  last_node().loop = std::make_shared<const Loop>(std::move(loop));
  return first;
}

ValueId Builder::Append(Op op, ValueIds inputs, std::vector<TensorType> outputs) {
  Node node{.op = std::move(op),
            .inputs = std::move(inputs),
            .placement = context_.placement,
            .origin = context_.origin,
            .role = context_.role,
            .recompute = context_.recompute};
  std::string name =
      absl::StrCat(graph_.origins[context_.origin].name,
                   context_.role == Role::kBackward ? "/backward/" : "/", node.op.name());
  for (TensorType& type : outputs) {
    std::string own = &type == &outputs.back() ? std::exchange(name, {}) : name;
    node.outputs.push_back(
        graph_.AddValue({std::move(own), std::move(type), {context_.placement}}));
  }
  graph_.nodes.push_back(std::move(node));
  return outputs.empty() ? kNoValue : last_node().outputs[0];
}

ValueId Builder::Constant(TensorType type, double value) {
  return Emit(ops::kConstant({std::move(type), value}));
}

ValueId Builder::Scale(ValueId x, double factor) { return Emit(ops::kScale({factor}), {x}); }

ValueId Builder::Cast(ValueId x, DType dtype) {
  return dtype == type(x).dtype ? Emit(ops::kIdentity, {x}) : Emit(ops::kCast({dtype}), {x});
}

ValueId Builder::Reshape(ValueId x, Shape shape) {
  return Emit(ops::kReshape({std::move(shape)}), {x});
}

ValueId Builder::Transpose(ValueId x, const Shape& permutation) {
  return Emit(ops::kTranspose({permutation}), {x});
}

ValueId Builder::Slice(ValueId x, int64_t axis, int64_t start, int64_t size) {
  return Emit(ops::kSlice({axis, start, size}), {x});
}

ValueId Builder::Sum(ValueId x, Shape axes) { return Emit(ops::kSum({std::move(axes)}), {x}); }

ValueId Builder::SumTo(ValueId x, const Shape& shape) {
  const Shape& from = this->shape(x);
  const auto extra = static_cast<int64_t>(from.size() - shape.size());
  Shape axes;
  for (int64_t axis = 0; axis < from.size(); ++axis) {
    if (axis < extra || shape[axis - extra] != from[axis]) axes.push_back(axis);
  }
  if (!axes.empty()) x = Sum(x, axes);
  return extra == 0 ? x : Reshape(x, shape);
}

ValueId Builder::Reshard(ValueId x, const Layout& layout, std::string cause) {
  if (graph_.layout(x) == layout) return x;
  const ValueId moved = Placed(Emit(ops::kReshard, {x}), layout);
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

ValueId Backward::output_gradient(int index) {
  ValueId& gradient = output_gradients_[index];
  if (gradient == kNoValue) gradient = Constant(type(output(index)), 0);
  return gradient;
}

}  // namespace troupe
