// Cases for the kernels that fusion and mixed precision call for. Most vary a plain case, and so
// inherit its awkward shapes and values.

#include <algorithm>
#include <map>

#include "job/chain.h"
#include "tests/runtime/kernels/case_list.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe {
namespace {

using enum ChainStep::Function;
constexpr int kNone = ChainStep::kNone;

void AddChains(CaseList& cases) {
  for (const Shape& shape : {Shape{3, 5, 24}, {7, 1031, 7}, {2, 1, 1}, {3, 0, 4}}) {
    const TestTensor x = cases.Floats(shape);
    const TestTensor row = cases.Floats({shape[2]});
    const TestTensor column = cases.Floats({shape[1], 1}, 1, 2);
    const auto add = [&](std::vector<TestTensor> inputs, const std::vector<ChainStep>& steps,
                         Attributes attributes = {}) {
      const TestTensor y = Output(shape).Within({9, shape[1], shape[2]}, {2, 0, 0});
      KernelCase& test =
          cases.Add("chain", std::move(inputs), std::vector(steps.back().output + 1, y),
                    WithSteps(std::move(attributes), steps));
      test.step = 5;
      test.micro_batch = 1;
    };
    add({x}, {{kIdentity, kNone, false, 0}});
    add({row, x}, {{kAdd, 1, false, 0}, {kGelu, kNone, false, 1}, {kIdentity, kNone, false, 2}});
    add({x, row, x}, {{kAdd, 1}, {kDropout}, {kSub, 2, true, 0}},
        WithRandomness({{"rate", 0.3}}, 0));
    add({x, column, cases.Floats({}), x}, {{kMul},
                                           {kDiv, 1},
                                           {kScale, kNone, false, 0, -0.5},
                                           {kExp},
                                           {kMul, 2},
                                           {kTanhGeluBackward, 3, true, 1}});
  }
}

void AddEpilogues(CaseList& cases, const KernelCase& plain) {
  const TestTensor& y = plain.outputs[0];
  const std::vector<TestTensor> biased = {plain.inputs[0], plain.inputs[1],
                                          cases.Floats({y.shape.back()})};
  const auto then = [&](ChainStep::Function function) {
    return Attributes(plain.attributes).Set("activation", static_cast<int64_t>(function));
  };
  cases.Add("matmul", biased, {y}, plain.attributes);
  cases.Add("matmul", biased, {y}, then(kRelu));
  cases.Add("matmul", biased, {y, y}, then(kTanhGelu));
  cases.Add("matmul", plain.inputs, {y, y}, then(kTanhGelu));
}

KernelCase WithAddend(CaseList& cases, KernelCase test) {
  const Shape shape = test.inputs[0].shape;
  test.attributes.Set("addend", 1);
  test.inputs.push_back(cases.Floats(shape));
  if (test.kind == "layer_norm" || test.kind == "rms_norm") test.outputs.push_back(Output(shape));
  return test;
}

void AddMergedLosses(CaseList& cases, const KernelCase& plain) {
  const TestTensor& logits = plain.inputs[1];
  if (logits.shape.back() != logits.logical_shape.back()) return;
  KernelCase merged =
      cases.Add("cross_entropy_and_gradient", {plain.inputs[0], logits, plain.inputs[2]},
                {plain.outputs[0], Output(plain.inputs[2].shape)}, plain.attributes);
  // The last classes become padding, and their labels faults.
  if (logits.shape.back() > 3) {
    cases.Add(merged.kind, merged.inputs, merged.outputs,
              merged.attributes.Set("classes", logits.shape.back() - 3));
  }
}

KernelCase TimeMajor(KernelCase test) {
  for (auto* tensors : {&test.inputs, &test.outputs}) {
    for (TestTensor& tensor : *tensors) tensor = reference::SwapHeadsAndTime(tensor);
  }
  test.attributes.Set("time_major", 1);
  return test;
}

// Of a time-major case.
void AddPacked(KernelCase test, std::vector<KernelCase>& cases) {
  const bool backward = test.kind == "attention_backward";
  const std::span<TestTensor> parts = std::span(test.inputs).subspan(backward ? 1 : 0, 3);
  Shape shape = parts[0].shape;
  if (shape != parts[0].logical_shape || shape[1] != parts[2].shape[1] ||
      shape[3] != parts[2].shape[3])
    return;
  test.attributes.Set("packed_heads", shape[2]);
  shape[2] += 2 * parts[1].shape[2];
  const KernelCase joined =
      RunReference({"concat", {parts.begin(), parts.end()}, {Output(shape)}, {{"axis", 2}}});
  std::ranges::fill(parts, joined.outputs[0]);
  if (backward) test.outputs = {Output(shape)};
  cases.push_back(std::move(test));
}

// Where the operands may be BF16, in ways that mixed precision asks for.
std::vector<std::string_view> NarrowForms(const KernelCase& test) {
  const bool adds = test.attributes.Flag("addend");
  if (!StepsOf(test.kind, test.attributes).empty()) return {"nnnn>nnn", "wn>n", "nw>wn"};
  if (test.kind == "matmul" || test.kind == "contract") return {"nn>ww", "nn>nn"};
  if (test.kind == "layer_norm") return {adds ? "wwnn>n" : "w>n", "n>nwwn"};
  if (test.kind == "rms_norm") return {"wwn>n", "n>nwn"};
  if (test.kind.ends_with("_norm_backward") && test.kind != "local_batch_norm_backward") {
    return {"n>w", "nnwwwn>n"};
  }
  const std::map<std::string_view, std::string_view> others = {
      {"sum", "n>w"},
      {"log_sum_exp", "n>w"},
      {"embedding", "n>w"},
      {"rotary", "n>n"},
      {"count_correct", "n>w"},
      {"cross_entropy_sum", "n>w"},
      {"cross_entropy_tokens", "n>w"},
      {"cross_entropy_backward", "wn>n"},
      {"cross_entropy_and_gradient", "wn>n"}};
  if (!others.contains(test.kind)) return {};
  return {others.at(test.kind)};
}

}  // namespace

KernelCase Narrowed(KernelCase test, std::string_view operands) {
  const auto narrow = [](std::vector<TestTensor>& tensors, std::string_view letters) {
    for (size_t index = 0; index < std::min(tensors.size(), letters.size()); ++index) {
      TestTensor& tensor = tensors[index];
      if (letters[index] != 'n' || tensor.dtype != DType::kF32) continue;
      tensor.dtype = DType::kBF16;
      std::ranges::transform(tensor.values, tensor.values.begin(), RoundedToBF16);
    }
  };
  narrow(test.inputs, operands.substr(0, operands.find('>')));
  narrow(test.outputs, operands.substr(operands.find('>') + 1));
  return test;
}

std::vector<KernelCase> FusedCases(const std::vector<KernelCase>& plain) {
  CaseList list;
  std::vector<KernelCase> varied;
  AddChains(list);
  // Aligned, as cuBLASLt's epilogues need.
  AddEpilogues(
      list, {"matmul", {list.Floats({2, 24, 32}), list.Floats({32, 40})}, {Output({2, 24, 40})}});
  for (const KernelCase& test : plain) {
    const std::string& kind = test.kind;
    if (kind == "matmul" && !test.attributes.Flag("transpose_a") &&
        test.attributes.Flag("transpose_b")) {
      AddEpilogues(list, test);
    } else if (kind.starts_with("layer_norm") || kind.starts_with("rms_norm")) {
      varied.push_back(WithAddend(list, test));
    } else if (kind == "batch_norm_apply") {
      varied.push_back(WithAddend(list, test));
      varied.back().attributes.Set("relu", 1);
    } else if (kind == "sgd_update" || kind == "adamw_update") {
      const Shape& shape = test.outputs[0].shape;
      varied.emplace_back(test).outputs.push_back(list.Integers(shape, DType::kBF16, -9, 9));
    } else if (kind == "cross_entropy_backward") {
      AddMergedLosses(list, test);
    } else if (kind == "rotary" || kind.starts_with("attention")) {
      varied.push_back(TimeMajor(test));
      if (kind != "rotary") AddPacked(varied.back(), varied);
    }
  }
  std::ranges::move(list.Take(), std::back_inserter(varied));
  return varied;
}

KernelCase AttentionInBF16(const KernelCase& wide) {
  const bool backward = wide.kind == "attention_backward";
  KernelCase test = Narrowed(wide, backward ? "nnnnn>nnn" : "nnn>n");
  test.slack = 0x1p-7;  // cuDNN rounds the weights to BF16.
  if (!backward) return test;
  KernelCase forward = test;
  forward.kind = "attention";
  forward.outputs = {Output(wide.inputs[4].shape), Output(wide.inputs[5].shape)};
  forward.inputs.erase(forward.inputs.begin() + 4, forward.inputs.begin() + 6);
  forward.inputs.erase(forward.inputs.begin());
  std::ranges::copy(Narrowed(RunReference(forward), ">n").outputs, test.inputs.begin() + 4);
  return test;
}

std::vector<KernelCase> GpuImageCases(const std::vector<KernelCase>& plain) {
  std::vector<KernelCase> cases;
  for (KernelCase test : plain) {
    const auto is = [&](const char* part) { return test.kind.find(part) != std::string::npos; };
    if (!is("conv2d") && !is("pool2d") && !is("batch_norm") && !is("channel_sum")) continue;
    std::string operands;
    for (const auto* tensors : {&test.inputs, &test.outputs}) {
      for (const TestTensor& tensor : *tensors) operands += tensor.shape.size() > 1 ? 'n' : 'w';
      operands += '>';
    }
    cases.push_back(Narrowed(test, operands));
    if (test.inputs[0].shape.size() != 4) continue;
    for (auto* tensors : {&test.inputs, &test.outputs}) {
      for (TestTensor& tensor : *tensors) tensor = reference::Permuted(tensor, {0, 2, 3, 1});
    }
    test.attributes.Set("channels_last", 1);
    cases.push_back(test);
    cases.push_back(Narrowed(test, operands));
  }
  return cases;
}

std::vector<KernelCase> NarrowCases(const std::vector<KernelCase>& wide) {
  std::vector<KernelCase> cases;
  for (const KernelCase& test : wide) {
    if (std::ranges::count(test.inputs, DType::kF32, &Operand::dtype) == 0) continue;
    for (const std::string_view form : NarrowForms(test)) {
      KernelCase& narrow = cases.emplace_back(Narrowed(test, form));
      const TestTensor& y = narrow.outputs[0];
      if (test.kind != "matmul" || y.dtype != DType::kBF16) continue;
      // These round what they go on with: the product before its epilogue, or a sum over matrices.
      const bool sums_matrices = test.inputs[1].shape.size() > 2;
      if (test.inputs.size() > 2 || test.attributes.Has("activation") || sums_matrices)
        narrow.slack = 0x1p-8;
    }
  }
  return cases;
}

}  // namespace troupe
