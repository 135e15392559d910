// Cases for the kernels that fusion and mixed precision call for. Most vary a plain case, and so
// inherit its awkward shapes and values.

#include <algorithm>
#include <map>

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
#include "tests/runtime/kernels/case_list.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe {
namespace {

void AddChains(CaseList& cases) {
  constexpr auto kIn = FromInput;
  constexpr auto kStep = FromStep;
  for (const Shape& shape : {Shape{3, 5, 24}, {7, 1031, 7}, {2, 1, 1}, {3, 0, 4}}) {
    const TestTensor x = cases.Floats(shape);
    const TestTensor row = cases.Floats({shape[2]});
    const TestTensor column = cases.Floats({shape[1], 1}, 1, 2);
    const auto add = [&](std::vector<TestTensor> inputs, const std::vector<ChainStep>& steps,
                         std::optional<ops::Dropout> dropout = {}) {
      std::vector<TestTensor> outputs;
      for (const ChainStep& step : steps) {
        if (!step.output) continue;
        const DType dtype =
            FindScalarFunction(step.function)->compares() ? DType::kBool : DType::kF32;
        outputs.push_back(Output(shape, dtype).Within({9, shape[1], shape[2]}, {2, 0, 0}));
      }
      KernelCase& test = cases.Add(ops::kChain({steps, dropout}), std::move(inputs), outputs);
      test.step = 5;
      test.micro_batch = 1;
    };
    add({x}, {{ops::kIdentity, {kIn(0)}, {0}}});
    add({row, x}, {{ops::kAdd, {kIn(0), kIn(1)}, {0}},
                   {ops::kGelu, {kStep(0)}, {1}},
                   {ops::kIdentity, {kStep(1)}, {2}}});
    add({x, row},
        {{ops::kAdd, {kIn(0), kIn(1)}},
         {ops::kDropout, {kStep(0)}},
         {ops::kSub, {kIn(0), kStep(1)}, {0}}},
        ops::Dropout{0.3, InMicroBatches(0)});
    add({x, column, cases.Floats({})}, {{ops::kMul, {kIn(0), kIn(0)}},
                                        {ops::kDiv, {kStep(0), kIn(1)}},
                                        {ops::kScale, {kStep(1)}, {0}, -0.5},
                                        {ops::kExp, {kStep(2)}},
                                        {ops::kMul, {kStep(3), kIn(2)}},
                                        {ops::kTanhGeluBackward, {kIn(0), kStep(4)}, {1}}});
    // All slots are in use at once, one of them by a stored result, and one is then used again.
    add({x, row, cases.Values(shape, DType::kBool), cases.Values({shape[1], 1}, DType::kBool)},
        {{ops::kIdentity, {kIn(0)}},
         {ops::kSin, {kStep(0)}, {0}},
         {ops::kLess, {kStep(0), kIn(1)}, {1}},
         {ops::kCos, {kIn(1)}},
         {ops::kWhere, {kStep(2), kStep(1), kStep(3)}},
         {ops::kIdentity, {kIn(3)}},
         {ops::kWhere, {kIn(2), kStep(5), kStep(0)}},
         {ops::kAdd, {kStep(6), kStep(4)}, {2}}});
    // The products equal the input only once they are rounded.
    const TestTensor whole = cases.Integers(shape, DType::kF32, 1, 99);
    add({whole},
        {{ops::kScale, {kIn(0)}, {}, 1.001, true}, {ops::kEqual, {kStep(0), kIn(0)}, {0}}});
  }
}

void AddEpilogues(CaseList& cases, const KernelCase& plain) {
  const TestTensor& y = plain.outputs[0];
  const std::vector<TestTensor> biased = {plain.inputs[0], plain.inputs[1],
                                          cases.Floats({y.shape.back()})};
  const auto add = [&](bool adds_bias, std::optional<OpKind> activation, bool keeps_argument) {
    ops::Matmul matmul = plain.op.As<ops::Matmul>();
    if (adds_bias) matmul.bias = {2};
    matmul.activation = activation;
    if (keeps_argument) matmul.preactivation = {1};
    cases.Add(ops::kMatmul(matmul), adds_bias ? biased : plain.inputs,
              std::vector(keeps_argument ? 2 : 1, y));
  };
  add(true, std::nullopt, false);
  add(true, ops::kRelu, false);
  add(true, ops::kTanhGelu, true);
  add(false, ops::kTanhGelu, true);
}

template <typename Attributes>
KernelCase WithAddend(CaseList& cases, KernelCase test) {
  test.op.Edit<Attributes>().addend = {static_cast<int>(test.inputs.size())};
  test.inputs.push_back(cases.Floats(Shape(test.inputs[0].shape)));
  if (!test.op.Is(ops::kLayerNorm, ops::kRmsNorm)) return test;
  test.op.Edit<ops::Norm>().sum = {static_cast<int>(test.outputs.size())};
  test.outputs.push_back(Output(test.inputs[0].shape));
  return test;
}

// Adds a product's result to an addend, and to its own output in the first and in a later
// micro-batch.
template <typename Attributes>
void AddSums(CaseList& cases, const KernelCase& plain, std::vector<KernelCase>& varied) {
  const std::vector<double> earlier = cases.Floats(plain.outputs[0].shape).values;
  KernelCase& added = varied.emplace_back(plain);
  added.op.Edit<Attributes>().addend = {2};
  added.inputs.push_back(Tensor(plain.outputs[0].shape, earlier));
  for (const int64_t micro_batch : {0, 2}) {
    KernelCase& test = varied.emplace_back(plain);
    test.op.Edit<Attributes>().accumulates = true;
    test.micro_batch = micro_batch;
    if (micro_batch > 0) test.outputs[0].values = earlier;
  }
}

template <typename Attributes>
KernelCase WithBF16Copy(CaseList& cases, KernelCase test) {
  test.op.Edit<Attributes>().bf16_copy = {static_cast<int>(test.outputs.size())};
  test.outputs.push_back(cases.Integers(Shape(test.outputs[0].shape), DType::kBF16, -9, 9));
  return test;
}

void AddMergedLosses(CaseList& cases, const KernelCase& plain) {
  const TestTensor& logits = plain.inputs[1];
  if (logits.shape.back() != logits.logical_shape.back()) return;
  KernelCase merged = cases.Add(ops::kCrossEntropyAndGradient(plain.op.As<ops::CrossEntropy>()),
                                {plain.inputs[0], logits, plain.inputs[2]},
                                {plain.outputs[0], Output(plain.inputs[2].shape)});
  // The last classes become padding, and their labels faults.
  if (logits.shape.back() > 3) {
    merged.op.Edit<ops::CrossEntropy>().classes = logits.shape.back() - 3;
    cases.Add(merged.op, merged.inputs, merged.outputs);
  }
}

KernelCase TimeMajor(KernelCase test) {
  reference::SwapHeadsAndTime(test);
  (test.op.Is(ops::kRotary) ? test.op.Edit<ops::Rotary>().time_major
                            : test.op.Edit<ops::Attention>().time_major) = true;
  return test;
}

// Of a time-major case.
void AddPacked(KernelCase test, std::vector<KernelCase>& cases) {
  const bool backward = test.op.Is(ops::kAttentionBackward);
  const std::span<TestTensor> parts = std::span(test.inputs).subspan(backward ? 1 : 0, 3);
  Shape shape = parts[0].shape;
  if (shape != parts[0].logical_shape || shape[1] != parts[2].shape[1] ||
      shape[3] != parts[2].shape[3] || test.op.As<ops::Attention>().dscores)
    return;
  test.op.Edit<ops::Attention>().packed_heads = shape[2];
  shape[2] += 2 * parts[1].shape[2];
  const KernelCase joined =
      RunReference({ops::kConcat({2}), {parts.begin(), parts.end()}, {Output(shape)}});
  std::ranges::fill(parts, joined.outputs[0]);
  if (backward) test.outputs = {Output(shape)};
  cases.push_back(std::move(test));
}

// Where the operands may be BF16, in ways that mixed precision asks for.
std::vector<OperandPositions> BF16Forms(const Op& op) {
  using Forms = std::vector<OperandPositions>;
  if (!AsChain(op).steps.empty()) return Forms{{{0, 1, 2, 3}, {0, 1, 2}}, {{1}, {0}}, {{0}, {1}}};
  if (op.Is(ops::kMatmul) && op.As<ops::Matmul>().accumulates) return {{.inputs = {0, 1}}};
  if (op.Is(ops::kMatmul) && op.As<ops::Matmul>().addend)
    return Forms{{{0, 1}, {}}, {{0, 1, 2}, {0}}};
  if (op.Is(ops::kMatmul, ops::kContract)) return Forms{{{0, 1}, {}}, {{0, 1}, {0, 1}}};
  if (op.Is(ops::kLayerNorm) && op.As<ops::Norm>().addend)
    return Forms{{{2, 3}, {0}}, {{0}, {0, 3}}};
  if (op.Is(ops::kLayerNorm)) return Forms{{{}, {0}}, {{0}, {0, 3}}};
  if (op.Is(ops::kRmsNorm)) return Forms{{{2}, {0}}, {{0}, {0, 2}}};
  if (op.Is(ops::kLayerNormBackward, ops::kRmsNormBackward))
    return Forms{{{0}, {}}, {{0, 1, 5}, {0}}};
  if (op.Is(ops::kSum, ops::kLogSumExp, ops::kEmbedding, ops::kCountCorrect, ops::kCrossEntropySum,
            ops::kCrossEntropyTokens))
    return {{.inputs = {0}}};
  if (op.Is(ops::kRotary)) return {{.inputs = {0}, .outputs = {0}}};
  if (op.Is(ops::kCrossEntropyBackward, ops::kCrossEntropyAndGradient))
    return {{.inputs = {1}, .outputs = {0}}};
  return {};
}

}  // namespace

KernelCase WithBF16(KernelCase test, const OperandPositions& positions) {
  const auto convert = [](std::vector<TestTensor>& tensors, const std::vector<size_t>& indices) {
    for (const size_t index : indices) {
      if (index >= tensors.size() || tensors[index].dtype != DType::kF32) continue;
      TestTensor& tensor = tensors[index];
      tensor.dtype = DType::kBF16;
      std::ranges::transform(tensor.values, tensor.values.begin(), RoundedToBF16);
    }
  };
  convert(test.inputs, positions.inputs);
  convert(test.outputs, positions.outputs);
  return test;
}

std::vector<KernelCase> FusedCases(const std::vector<KernelCase>& plain) {
  CaseList list;
  std::vector<KernelCase> varied;
  AddChains(list);
  // Aligned, as cuBLASLt's epilogues need.
  AddEpilogues(
      list,
      {ops::kMatmul({}), {list.Floats({2, 24, 32}), list.Floats({32, 40})}, {Output({2, 24, 40})}});
  for (const KernelCase& test : plain) {
    const Op& op = test.op;
    if (op.Is(ops::kMatmul) && !op.As<ops::Matmul>().transpose_a &&
        op.As<ops::Matmul>().transpose_b) {
      AddEpilogues(list, test);
    } else if (op.Is(ops::kMatmul) && op.As<ops::Matmul>().transpose_a) {
      AddSums<ops::Matmul>(list, test, varied);
    } else if (op.Is(ops::kEmbeddingBackward)) {
      AddSums<ops::Embedding>(list, test, varied);
    } else if (op.Is(ops::kLayerNorm, ops::kRmsNorm)) {
      varied.push_back(WithAddend<ops::Norm>(list, test));
    } else if (op.Is(ops::kLayerNormBackward, ops::kRmsNormBackward)) {
      varied.push_back(WithAddend<ops::NormBackward>(list, test));
    } else if (op.Is(ops::kBatchNormApply)) {
      varied.push_back(WithAddend<ops::BatchNormApply>(list, test));
      varied.back().op.Edit<ops::BatchNormApply>().relu = true;
    } else if (op.Is(ops::kSgdUpdate)) {
      varied.push_back(WithBF16Copy<ops::Sgd>(list, test));
    } else if (op.Is(ops::kAdamWUpdate)) {
      varied.push_back(WithBF16Copy<ops::AdamW>(list, test));
    } else if (op.Is(ops::kCrossEntropyBackward)) {
      AddMergedLosses(list, test);
    } else if (op.Is(ops::kRotary, ops::kAttention, ops::kAttentionBackward)) {
      varied.push_back(TimeMajor(test));
      if (!op.Is(ops::kRotary)) AddPacked(varied.back(), varied);
    }
  }
  std::ranges::move(list.Take(), std::back_inserter(varied));
  std::ranges::move(ChannelsLastCases(plain), std::back_inserter(varied));
  return varied;
}

KernelCase AttentionInBF16(const KernelCase& wide) {
  const bool backward = wide.op.Is(ops::kAttentionBackward);
  KernelCase test = WithBF16(wide, backward ? OperandPositions{{0, 1, 2, 3, 4}, {0, 1, 2}}
                                            : OperandPositions{{0, 1, 2}, {0}});
  test.slack = 0x1p-7;  // cuDNN rounds the weights to BF16.
  if (!backward) return test;
  KernelCase forward = test;
  ops::Attention attention = wide.op.As<ops::Attention>();
  for (ops::OptionalInput* mask : {&attention.key_mask, &attention.segment_ids, &attention.bias}) {
    if (*mask) mask->index -= 3;  // The forward pass lacks dy, y and the log-sum-exp.
  }
  attention.dscores = {};
  forward.op = ops::kAttention(attention);
  forward.outputs = {Output(wide.inputs[4].shape), Output(wide.inputs[5].shape)};
  forward.inputs.erase(forward.inputs.begin() + 4, forward.inputs.begin() + 6);
  forward.inputs.erase(forward.inputs.begin());
  std::ranges::copy(WithBF16(RunReference(forward), {.outputs = {0}}).outputs,
                    test.inputs.begin() + 4);
  return test;
}

std::vector<KernelCase> ChannelsLastCases(const std::vector<KernelCase>& plain) {
  std::vector<KernelCase> cases;
  for (KernelCase test : plain) {
    if (reference::ChannelsLastFlag(test.op) == nullptr || test.inputs[0].shape.size() != 4)
      continue;
    for (auto* tensors : {&test.inputs, &test.outputs}) {
      for (TestTensor& tensor : *tensors) tensor = reference::Permuted(tensor, {0, 2, 3, 1});
    }
    *reference::ChannelsLastFlag(test.op) = true;
    cases.push_back(std::move(test));
  }
  return cases;
}

std::vector<KernelCase> ColumnSumCases(const std::vector<KernelCase>& others) {
  std::vector<KernelCase> cases;
  for (KernelCase test : others) {
    if (!test.op.Is(ops::kChain, ops::kLayerNormBackward, ops::kRmsNormBackward)) continue;
    const Shape shape = test.outputs[0].shape;
    const auto add = [&](TestTensor output) {
      test.outputs.push_back(std::move(output));
      return ops::OptionalOutput{static_cast<int>(test.outputs.size()) - 1};
    };
    Shape sums(shape.size(), 1);
    sums.back() = shape.back();
    if (test.op.Is(ops::kChain)) {
      int count = 0;
      for (ChainStep& step : test.op.Edit<ops::Chain>().steps) {
        step.sums = step.output && count++ < kMostChainSums;
        if (step.sums) add(Output(sums));
      }
    } else {
      auto& norm = test.op.Edit<ops::NormBackward>();
      norm.column_sums = add(Output(sums));
      norm.bf16_copy = add(Output(shape, DType::kBF16));
    }
    cases.push_back(std::move(test));
  }
  return cases;
}

std::vector<KernelCase> BF16ImageCases(const std::vector<KernelCase>& wide) {
  std::vector<KernelCase> cases;
  for (KernelCase test : wide) {
    if (reference::ChannelsLastFlag(test.op) == nullptr) continue;
    const auto images = [](const std::vector<TestTensor>& tensors) {
      std::vector<size_t> positions;
      for (size_t index = 0; index < tensors.size(); ++index) {
        if (tensors[index].shape.size() > 1) positions.push_back(index);
      }
      return positions;
    };
    cases.push_back(WithBF16(test, {images(test.inputs), images(test.outputs)}));
  }
  return cases;
}

std::vector<KernelCase> BF16Cases(const std::vector<KernelCase>& wide) {
  std::vector<KernelCase> cases;
  for (const KernelCase& test : wide) {
    if (std::ranges::count(test.inputs, DType::kF32, &Operand::dtype) == 0) continue;
    for (const OperandPositions& form : BF16Forms(test.op)) {
      KernelCase& converted = cases.emplace_back(WithBF16(test, form));
      const TestTensor& y = converted.outputs[0];
      if (!test.op.Is(ops::kMatmul) || y.dtype != DType::kBF16) continue;
      // These round what they go on with: the product before its epilogue, or a sum over matrices.
      const auto& matmul = test.op.As<ops::Matmul>();
      const bool sums_matrices = test.inputs[1].shape.size() > 2;
      if (matmul.bias || matmul.activation || sums_matrices) converted.slack = 0x1p-8;
    }
  }
  return cases;
}

}  // namespace troupe
