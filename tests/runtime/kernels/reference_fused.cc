// A fused kernel computes what the plain kernels that it replaces would.

#include <algorithm>
#include <array>
#include <utility>

#include "job/chain.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe::reference {
namespace {

using Function = ChainStep::Function;

Attributes Without(const Attributes& attributes, std::string_view name) {
  Attributes rest;
  for (const auto& [key, value] : attributes.entries()) {
    if (key != name) rest.Set(key, value);
  }
  return rest;
}

// One plain kernel, at the step and micro-batch of `test`, into an F32 tensor placed as `like`.
TestTensor Plain(const KernelCase& test, std::string kind, std::vector<TestTensor> inputs,
                 const Operand& like, Attributes attributes = {}) {
  return RunReference({std::move(kind),
                       std::move(inputs),
                       {Output(like.shape).Within(like.logical_shape, like.start)},
                       std::move(attributes),
                       test.step,
                       test.micro_batch})
      .outputs[0];
}

TestTensor Step(const KernelCase& test, const ChainStep& step, std::vector<TestTensor> arguments) {
  constexpr std::array kKinds = {"scale",         "neg",
                                 "scale",         "dropout",
                                 "relu",          "silu",
                                 "tanh",          "sigmoid",
                                 "gelu",          "gelu",
                                 "exp",           "log",
                                 "sqrt",          "rsqrt",
                                 "add",           "sub",
                                 "mul",           "div",
                                 "relu_backward", "silu_backward",
                                 "tanh_backward", "sigmoid_backward",
                                 "gelu_backward", "gelu_backward"};
  const bool tanh =
      step.function == Function::kTanhGelu || step.function == Function::kTanhGeluBackward;
  if (step.function < Function::kAdd) arguments.resize(1);
  return Plain(
      test, kKinds.at(static_cast<size_t>(step.function)), std::move(arguments), test.outputs[0],
      Attributes(test.attributes).Set("factor", double{step.factor}).Set("tanh", tanh ? 1 : 0));
}

void Chain(KernelCase& test) {
  TestTensor value = Plain(test, "expand", {test.inputs[0]}, test.outputs[0]);
  for (const ChainStep& step : StepsOf(test.kind, test.attributes)) {
    std::vector<TestTensor> arguments = {value, step.input < 0 ? value : test.inputs[step.input]};
    if (step.swapped) std::swap(arguments[0], arguments[1]);
    value = Step(test, step, std::move(arguments));
    if (step.output >= 0) test.outputs[step.output].values = value.values;
  }
}

void ProductWithEpilogue(KernelCase& test) {
  const Operand& y = test.outputs[0];
  TestTensor value = Plain(test, "matmul", {test.inputs[0], test.inputs[1]}, y,
                           Without(test.attributes, "activation"));
  if (test.inputs.size() > 2) value = Plain(test, "add", {value, test.inputs[2]}, y);
  test.outputs.back().values = value.values;
  if (!test.attributes.Has("activation")) return;
  const auto activation = static_cast<Function>(test.attributes.Integer("activation"));
  test.outputs[0].values = Step(test, {activation}, {value}).values;
}

// Moves the results of a plain run of `inner` to the case.
void Finish(const KernelCase& inner, KernelCase& test) {
  const KernelCase done = RunReference(inner);
  for (size_t index = 0; index < done.outputs.size(); ++index) {
    test.outputs[index].values = done.outputs[index].values;
  }
}

void WithAddend(KernelCase& test) {
  KernelCase inner = test;
  inner.attributes = Without(Without(test.attributes, "addend"), "relu");
  const bool adds = test.attributes.Flag("addend");
  if (adds) inner.inputs.pop_back();
  if (test.kind == "layer_norm" || test.kind == "rms_norm") {
    TestTensor& sum = test.outputs.back();
    sum.values = Plain(test, "add", {test.inputs[0], test.inputs.back()}, sum).values;
    if (sum.dtype == DType::kBF16)
      std::ranges::transform(sum.values, sum.values.begin(), RoundedToBF16);
    inner.inputs[0] = sum;
    inner.outputs.pop_back();
    return Finish(inner, test);
  }
  Finish(inner, test);
  TestTensor& y = test.outputs[0];
  if (adds) y.values = Plain(test, "add", {y, test.inputs.back()}, y).values;
  if (test.attributes.Flag("relu")) y.values = Plain(test, "relu", {y}, y).values;
}

void CrossEntropyAndGradient(KernelCase& test) {
  const TestTensor& labels = test.inputs[2];
  const Attributes last = {{"axis", std::ssize(labels.shape)}, {"start", 0}};
  Shape shape = test.inputs[1].shape;
  shape.back() = test.attributes.Integer("classes", shape.back());
  const TestTensor logits = Plain(test, "slice", {test.inputs[1]}, Output(shape), last);
  shape.back() = 1;
  const TestTensor total = Plain(test, "log_sum_exp", {logits}, Output(shape));
  const KernelCase losses = RunReference({"cross_entropy_tokens",
                                          {logits, labels, total},
                                          {test.outputs[1]},
                                          test.attributes,
                                          0,
                                          0,
                                          test.fault});
  const TestTensor gradient =
      Plain(test, "cross_entropy_backward", {test.inputs[0], logits, labels, total}, logits,
            test.attributes);
  test.outputs[0].values = Plain(test, "pad", {gradient}, test.outputs[0], last).values;
  test.outputs[1].values = losses.outputs[0].values;
  test.fault = losses.fault;
}

void TimeMajor(KernelCase& test) {
  KernelCase inner = test;
  inner.attributes = Without(Without(test.attributes, "time_major"), "packed_heads");
  const bool backward = test.kind == "attention_backward";
  const bool packed = test.attributes.Has("packed_heads");
  if (packed) {
    const int64_t heads = test.attributes.Integer("packed_heads");
    const int64_t groups = (test.inputs[1].shape[2] - heads) / 2;
    if (backward) inner.outputs.resize(3);
    for (int64_t part = 0, start = 0; part < 3; start += part++ == 0 ? heads : groups) {
      TestTensor& input = inner.inputs[part + (backward ? 1 : 0)];
      TestTensor kept = input;
      kept.shape[2] = kept.logical_shape[2] = part == 0 ? heads : groups;
      input = Plain(test, "slice", {input}, kept, {{"axis", 2}, {"start", start}});
      if (backward) inner.outputs[part] = Output(kept.shape);
    }
  }
  const auto swap = [](std::vector<TestTensor>& tensors) {
    for (TestTensor& tensor : tensors) tensor = SwapHeadsAndTime(tensor);
  };
  swap(inner.inputs);
  swap(inner.outputs);
  inner = RunReference(inner);
  swap(inner.outputs);
  if (packed && backward) {
    inner.outputs = {Plain(test, "concat", inner.outputs, test.outputs[0], {{"axis", 2}})};
  }
  for (size_t index = 0; index < inner.outputs.size(); ++index) {
    test.outputs[index].values = inner.outputs[index].values;
  }
}

void ChannelsLast(KernelCase& test) {
  KernelCase inner = test;
  inner.attributes = Without(test.attributes, "channels_last");
  for (auto* tensors : {&inner.inputs, &inner.outputs}) {
    for (TestTensor& tensor : *tensors) tensor = Permuted(tensor, {0, 3, 1, 2});
  }
  inner = RunReference(inner);
  for (size_t index = 0; index < inner.outputs.size(); ++index) {
    test.outputs[index].values = Permuted(inner.outputs[index], {0, 2, 3, 1}).values;
  }
}

void UpdateWithCopy(KernelCase& test) {
  KernelCase inner = test;
  inner.outputs.pop_back();
  Finish(inner, test);
  const bool skips = test.inputs[0].values[2] != 0;
  if (!skips) test.outputs.back().values = test.outputs[0].values;
}

}  // namespace

TestTensor Permuted(const TestTensor& tensor, const Shape& permutation) {
  if (tensor.shape.size() != 4) return tensor;
  TestTensor moved = tensor;
  for (const auto axes : {&Operand::shape, &Operand::start, &Operand::logical_shape}) {
    for (size_t axis = 0; axis < 4; ++axis) (moved.*axes)[axis] = (tensor.*axes)[permutation[axis]];
  }
  if (tensor.values.empty()) return moved;
  moved.values = Plain({}, "transpose", {tensor}, moved, {{"perm", permutation}}).values;
  return moved;
}

bool RunFused(KernelCase& test) {
  if (test.attributes.Flag("channels_last")) {
    ChannelsLast(test);
  } else if (test.outputs.size() > 1 && test.outputs.back().dtype == DType::kBF16 &&
             test.kind.ends_with("_update")) {
    UpdateWithCopy(test);
  } else if (test.kind == "chain") {
    Chain(test);
  } else if (test.kind == "cross_entropy_and_gradient") {
    CrossEntropyAndGradient(test);
  } else if (test.kind == "matmul" &&
             (test.inputs.size() > 2 || test.attributes.Has("activation"))) {
    ProductWithEpilogue(test);
  } else if (test.attributes.Flag("addend") || test.attributes.Flag("relu")) {
    WithAddend(test);
  } else if (test.attributes.Flag("time_major")) {
    TimeMajor(test);
  } else {
    return false;
  }
  return true;
}

}  // namespace troupe::reference
