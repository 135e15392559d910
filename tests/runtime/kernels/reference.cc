#include "tests/runtime/kernels/reference.h"

#include "runtime/device/random.h"

namespace troupe {

KernelCase RunReference(KernelCase test) {
  reference::Table table;
  for (const auto family :
       {reference::Movements, reference::Indexing, reference::Images, reference::Elementwise,
        reference::Reductions, reference::Layers, reference::Losses, reference::Training}) {
    table.merge(family());
  }
  for (TestTensor& output : test.outputs) output.values.resize(ElementCount(output.shape));
  if (!reference::RunFused(test)) table.at(test.kind)(test);
  for (TestTensor& output : test.outputs) {
    output.values = Tensor(output.shape, output.values, output.dtype).values;
  }
  return test;
}

namespace reference {

void ForEachPosition(const Shape& shape, const std::function<void(const Shape&)>& visit) {
  Shape position(shape.size(), 0);
  for (int64_t left = ElementCount(shape); left > 0; --left) {
    visit(position);
    for (size_t axis = shape.size(); axis-- > 0 && ++position[axis] == shape[axis];) {
      position[axis] = 0;
    }
  }
}

int64_t IndexOf(const Shape& shape, const Shape& position) {
  int64_t index = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    index = index * shape[axis] + position[position.size() - shape.size() + axis];
  }
  return index;
}

uint32_t RandomWord(const KernelCase& test, const Operand& shard, Shape position) {
  Shape whole = shard.logical_shape;
  for (size_t axis = 0; axis < whole.size(); ++axis) position[axis] += shard.start[axis];
  if (test.attributes.Has("micro_batches")) {
    const int64_t axis = test.attributes.Integer("micro_batch_axis");
    position[axis] += test.micro_batch * whole[axis];
    whole[axis] *= test.attributes.Integer("micro_batches");
  }
  const int64_t index = IndexOf(whole, position);
  return Philox(test.attributes.Integer("key"), index / 4, test.step).word[index % 4];
}

double DropoutFactor(const KernelCase& test, double rate, const Operand& shard,
                     const Shape& position) {
  return RandomWord(test, shard, position) < DropThreshold(rate) ? 0 : 1 / (1 - rate);
}

double Wrap(uint64_t bits, DType dtype) {
  if (dtype == DType::kI32) return static_cast<int32_t>(bits);
  return static_cast<double>(static_cast<int64_t>(bits));
}

}  // namespace reference
}  // namespace troupe
