// A fused kernel computes what the plain kernels that it replaces would.

#include <algorithm>
#include <array>
#include <utility>

#include "job/kinds/chain.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/images.h"
#include "job/kinds/indexing.h"
#include "job/kinds/layers.h"
#include "job/kinds/losses.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"
#include "job/kinds/training.h"
#include "job/ops/registry.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe::reference {
namespace {

// One plain kernel, at the step and micro-batch of `test`, into an F32 tensor placed as `like`.
TestTensor Plain(const KernelCase& test, Op op, std::vector<TestTensor> inputs,
                 const Operand& like) {
  return RunReference({std::move(op),
                       std::move(inputs),
                       {Output(like.shape).Within(like.logical_shape, like.start)},

                       test.step,
                       test.micro_batch})
      .outputs[0];
}

TestTensor Step(const KernelCase& test, const ChainStep& step, std::vector<TestTensor> arguments) {
  Op op = KindNamed(step.function.name());
  if (op.Is(ops::kIdentity, ops::kScale)) op = ops::kScale({step.factor.value_or(1)});
  if (op.Is(ops::kDropout)) op = ops::kDropout(test.op.As<ops::Chain>().dropout.value());
  TestTensor result = Plain(test, std::move(op), std::move(arguments), test.outputs[0]);
  if (step.rounds) std::ranges::transform(result.values, result.values.begin(), RoundedToBF16);
  return result;
}

void SumColumns(const TestTensor& terms, TestTensor& sums) {
  std::ranges::fill(sums.values, 0);
  for (size_t i = 0; i < terms.values.size(); ++i)
    sums.values[i % sums.values.size()] += terms.values[i];
}

void Chain(KernelCase& test) {
  const TestTensor& like = test.outputs[0];
  auto sums =
      test.outputs.end() - std::ranges::count_if(test.op.As<ops::Chain>().steps, &ChainStep::sums);
  std::vector<TestTensor> results;
  for (const ChainStep& step : test.op.As<ops::Chain>().steps) {
    std::vector<TestTensor> arguments;
    for (const auto& [is_step, index] : step.arguments) {
      arguments.push_back(
          is_step ? results.at(index)
                  : Plain(test, ops::kExpand({like.shape}), {test.inputs.at(index)}, like));
    }
    results.push_back(Step(test, step, std::move(arguments)));
    if (step.output) test.outputs[step.output.index].values = results.back().values;
    if (step.sums) SumColumns(results.back(), *sums++);
  }
}

void ProductWithEpilogue(KernelCase& test) {
  const Operand& y = test.outputs[0];
  const auto& matmul = test.op.As<ops::Matmul>();
  TestTensor value = Plain(test, ops::kMatmul({matmul.transpose_a, matmul.transpose_b}),
                           {test.inputs[0], test.inputs[1]}, y);
  if (matmul.bias) value = Plain(test, ops::kAdd, {value, test.inputs[matmul.bias.index]}, y);
  if (matmul.preactivation) test.outputs[matmul.preactivation.index].values = value.values;
  if (matmul.activation) value = Step(test, {*matmul.activation}, {value});
  test.outputs[0].values = value.values;
}

// Moves the results of a plain run of `inner` to the case.
void Finish(const KernelCase& inner, KernelCase& test) {
  const KernelCase done = RunReference(inner);
  for (size_t index = 0; index < done.outputs.size(); ++index) {
    test.outputs[index].values = done.outputs[index].values;
  }
}

template <typename Attributes>
bool HasAddend(const Op& op) {
  return op.If<Attributes>() != nullptr && op.As<Attributes>().addend;
}

template <typename Attributes>
void WithAddend(KernelCase& test, bool relu = false) {
  KernelCase inner = test;
  inner.op.Edit<Attributes>().addend = {};
  if (relu) inner.op.Edit<ops::BatchNormApply>().relu = false;
  const bool adds = HasAddend<Attributes>(test.op);
  if (adds) inner.inputs.pop_back();
  if (test.op.Is(ops::kLayerNorm) || test.op.Is(ops::kRmsNorm)) {
    TestTensor& sum = test.outputs.back();
    sum.values = Plain(test, ops::kAdd, {test.inputs[0], test.inputs.back()}, sum).values;
    if (sum.dtype == DType::kBF16)
      std::ranges::transform(sum.values, sum.values.begin(), RoundedToBF16);
    inner.inputs[0] = sum;
    inner.outputs.pop_back();
    return Finish(inner, test);
  }
  Finish(inner, test);
  TestTensor& y = test.outputs[0];
  if (adds) y.values = Plain(test, ops::kAdd, {y, test.inputs.back()}, y).values;
  if (relu) y.values = Plain(test, ops::kRelu, {y}, y).values;
}

template <typename Attributes>
bool Adds(const Op& op) {
  return HasAddend<Attributes>(op) ||
         (op.If<Attributes>() != nullptr && op.As<Attributes>().accumulates);
}

template <typename Attributes>
void ProductWithSum(KernelCase& test) {
  KernelCase inner = test;
  inner.op.Edit<Attributes>().addend = {};
  inner.op.Edit<Attributes>().accumulates = false;
  inner.inputs.resize(2);
  TestTensor& y = test.outputs[0];
  inner.outputs = {Output(y.shape).Within(y.logical_shape, y.start)};
  const bool has_addend = HasAddend<Attributes>(test.op);
  const TestTensor product = RunReference(inner).outputs[0];
  y.values = has_addend || test.micro_batch > 0
                 ? Plain(test, ops::kAdd, {product, has_addend ? test.inputs[2] : y}, y).values
                 : product.values;
}

// The sums and the copy are the last two outputs.
void NormGradientWithSums(KernelCase& test) {
  KernelCase inner = test;
  inner.op.Edit<ops::NormBackward>().column_sums = {};
  inner.op.Edit<ops::NormBackward>().bf16_copy = {};
  inner.outputs.resize(test.outputs.size() - 2);
  inner.outputs[0].dtype = DType::kF32;
  Finish(inner, test);
  SumColumns(test.outputs[0], test.outputs.end()[-2]);
  test.outputs.back().values = test.outputs[0].values;
}

void CrossEntropyAndGradient(KernelCase& test) {
  const TestTensor& labels = test.inputs[2];
  const int64_t last = std::ssize(labels.shape);
  const auto& loss = test.op.As<ops::CrossEntropy>();
  Shape shape = test.inputs[1].shape;
  const int64_t padding = shape.back() - loss.classes.value_or(shape.back());
  shape.back() -= padding;
  const TestTensor logits =
      Plain(test, ops::kSlice({last, 0, shape.back()}), {test.inputs[1]}, Output(shape));
  shape.back() = 1;
  const TestTensor total = Plain(test, ops::kLogSumExp({{last}}), {logits}, Output(shape));
  const KernelCase losses = RunReference({ops::kCrossEntropyTokens(loss),
                                          {logits, labels, total},
                                          {test.outputs[1]},
                                          0,
                                          0,
                                          test.fault});
  const TestTensor gradient = Plain(test, ops::kCrossEntropyBackward(loss),
                                    {test.inputs[0], logits, labels, total}, logits);
  test.outputs[0].values =
      Plain(test, ops::kPad({last, 0, padding}), {gradient}, test.outputs[0]).values;
  test.outputs[1].values = losses.outputs[0].values;
  test.fault = losses.fault;
}

void TimeMajor(KernelCase& test) {
  KernelCase inner = test;
  std::optional<int64_t> packed;
  if (test.op.Is(ops::kRotary)) {
    inner.op.Edit<ops::Rotary>().time_major = false;
  } else {
    auto& attention = inner.op.Edit<ops::Attention>();
    attention.time_major = false;
    std::swap(packed, attention.packed_heads);
  }
  const bool backward = test.op.Is(ops::kAttentionBackward);

  if (packed) {
    const int64_t heads = *packed;
    const int64_t groups = (test.inputs[1].shape[2] - heads) / 2;
    if (backward) inner.outputs.resize(3);
    for (int64_t part = 0, start = 0; part < 3; start += part++ == 0 ? heads : groups) {
      TestTensor& input = inner.inputs[part + (backward ? 1 : 0)];
      TestTensor kept = input;
      kept.shape[2] = kept.logical_shape[2] = part == 0 ? heads : groups;
      input = Plain(test, ops::kSlice({2, start, kept.shape[2]}), {input}, kept);
      if (backward) inner.outputs[part] = Output(kept.shape);
    }
  }
  SwapHeadsAndTime(inner);
  inner = RunReference(inner);
  SwapHeadsAndTime(inner);
  if (packed && backward) {
    inner.outputs = {Plain(test, ops::kConcat({2}), inner.outputs, test.outputs[0])};
  }
  for (size_t index = 0; index < inner.outputs.size(); ++index) {
    test.outputs[index].values = inner.outputs[index].values;
  }
}

void ChannelsLast(KernelCase& test) {
  KernelCase inner = test;
  *ChannelsLastFlag(inner.op) = false;
  for (auto* tensors : {&inner.inputs, &inner.outputs}) {
    for (TestTensor& tensor : *tensors) tensor = Permuted(tensor, {0, 3, 1, 2});
  }
  inner = RunReference(inner);
  for (size_t index = 0; index < inner.outputs.size(); ++index) {
    test.outputs[index].values = Permuted(inner.outputs[index], {0, 2, 3, 1}).values;
  }
}

template <typename Attributes>
void UpdateWithCopy(KernelCase& test) {
  KernelCase inner = test;
  inner.op.Edit<Attributes>().bf16_copy = {};
  inner.outputs.pop_back();
  Finish(inner, test);
  const bool skips = test.inputs[0].values[1] != 0;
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
  moved.values = Plain({}, ops::kTranspose({permutation}), {tensor}, moved).values;
  return moved;
}

void SwapHeadsAndTime(KernelCase& test) {
  const auto* attention = test.op.If<ops::Attention>();
  const auto swap = [](std::vector<TestTensor>& tensors, int kept) {
    for (int index = 0; index < std::ssize(tensors); ++index) {
      if (index != kept) tensors[index] = Permuted(tensors[index], {0, 2, 1, 3});
    }
  };
  swap(test.inputs, attention != nullptr ? attention->bias.index : -1);
  swap(test.outputs, attention != nullptr ? attention->dscores.index : -1);
}

bool RunFused(KernelCase& test) {
  const Op& op = test.op;
  if (const bool* channels_last = ChannelsLastFlag(test.op);
      channels_last != nullptr && *channels_last) {
    ChannelsLast(test);
  } else if (op.Is(ops::kSgdUpdate) && op.As<ops::Sgd>().bf16_copy) {
    UpdateWithCopy<ops::Sgd>(test);
  } else if (op.Is(ops::kAdamWUpdate) && op.As<ops::AdamW>().bf16_copy) {
    UpdateWithCopy<ops::AdamW>(test);
  } else if (op.Is(ops::kChain)) {
    Chain(test);
  } else if (op.Is(ops::kCrossEntropyAndGradient)) {
    CrossEntropyAndGradient(test);
  } else if (const auto* matmul = op.If<ops::Matmul>();
             matmul != nullptr && (matmul->bias || matmul->activation)) {
    ProductWithEpilogue(test);
  } else if (Adds<ops::Matmul>(op)) {
    ProductWithSum<ops::Matmul>(test);
  } else if (Adds<ops::Embedding>(op)) {
    ProductWithSum<ops::Embedding>(test);
  } else if (const auto* norm = op.If<ops::NormBackward>(); norm != nullptr && norm->column_sums) {
    NormGradientWithSums(test);
  } else if (HasAddend<ops::Norm>(op)) {
    WithAddend<ops::Norm>(test);
  } else if (HasAddend<ops::NormBackward>(op)) {
    WithAddend<ops::NormBackward>(test);
  } else if (const auto* apply = op.If<ops::BatchNormApply>();
             apply != nullptr && (apply->addend || apply->relu)) {
    WithAddend<ops::BatchNormApply>(test, apply->relu);
  } else if ((op.Is(ops::kRotary) && op.As<ops::Rotary>().time_major) ||
             (op.If<ops::Attention>() != nullptr && op.As<ops::Attention>().time_major)) {
    TimeMajor(test);
  } else {
    return false;
  }
  return true;
}

}  // namespace troupe::reference
