#include "tests/runtime/kernels/reference.h"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "job/kinds/elementwise.h"
#include "job/kinds/images.h"
#include "job/kinds/indexing.h"
#include "job/kinds/movement.h"
#include "job/kinds/reductions.h"
#include "runtime/device/random.h"

namespace troupe {

KernelCase RunReference(KernelCase test) {
  reference::Table table;
  for (const auto family :
       {reference::Movements, reference::Indexing, reference::Images, reference::Elementwise,
        reference::Reductions, reference::Layers, reference::Losses, reference::Training}) {
    std::ranges::move(family(), std::back_inserter(table));
  }
  for (TestTensor& output : test.outputs) output.values.resize(ElementCount(output.shape));
  if (!reference::RunFused(test)) {
    const auto found =
        std::ranges::find(table, test.op.kind(), &reference::Table::value_type::first);
    table.at(found - table.begin()).second(test);
  }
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

uint32_t RandomWord(const KernelCase& test, const ops::Random& random, const Operand& shard,
                    Shape position) {
  Shape whole = shard.logical_shape;
  for (size_t axis = 0; axis < whole.size(); ++axis) position[axis] += shard.start[axis];
  if (random.micro_batches > 1) {
    const int64_t axis = random.micro_batch_axis;
    position[axis] += test.micro_batch * whole[axis];
    whole[axis] *= random.micro_batches;
  }
  const int64_t index = IndexOf(whole, position);
  return Philox(random.key, index / 4, test.step).word[index % 4];
}

double DropoutFactor(const KernelCase& test, const ops::Dropout& dropout, const Operand& shard,
                     const Shape& position) {
  const auto& [rate, random] = dropout;
  return RandomWord(test, random, shard, position) < DropThreshold(rate) ? 0 : 1 / (1 - rate);
}

bool* ChannelsLastFlag(Op& op) {
  bool* flag = nullptr;
  const auto find = [&]<typename Attributes>(const Attributes& /*any*/) {
    if (op.If<Attributes>() != nullptr) flag = &op.Edit<Attributes>().channels_last;
  };
  std::apply([&](const auto&... structs) { (find(structs), ...); },
             std::tuple<ops::Convolution, ops::Pooling, ops::ChannelSum, ops::BatchNorm,
                        ops::BatchNormApply, ops::BatchNormInputGradient>());
  return flag;
}

int64_t AxisOf(const Op& op) {
  if (const auto* slice = op.If<ops::Slice>()) return slice->axis;
  if (const auto* pad = op.If<ops::Pad>()) return pad->axis;
  if (const auto* batches = op.If<ops::MicroBatches>()) return batches->axis;
  if (const auto* slice = op.If<ops::DynamicSlice>()) return slice->axis;
  if (const auto* gather = op.If<ops::Gather>()) return gather->axis;
  if (const auto* cumsum = op.If<ops::Cumsum>()) return cumsum->axis;
  return op.As<ops::Axis>().axis;
}

double Wrap(uint64_t bits, DType dtype) {
  if (dtype == DType::kI32) return static_cast<int32_t>(bits);
  return static_cast<double>(static_cast<int64_t>(bits));
}

}  // namespace reference
}  // namespace troupe
