// Cases for losses and optimisers.

#include <array>
#include <bit>

#include "job/kinds/losses.h"
#include "job/kinds/step.h"
#include "job/kinds/training.h"
#include "tests/runtime/kernels/case_list.h"

namespace troupe {
namespace {

using enum DType;

void AddCrossEntropy(CaseList& cases, const TestTensor& logits, const TestTensor& labels,
                     int64_t ignored) {
  Shape rows = logits.shape;
  rows.back() = 1;
  const TestTensor log_sum_exp = cases.Floats(rows, 2, 5);
  const ops::CrossEntropy attributes = {.ignore_index = ignored};
  cases.Add(ops::kCrossEntropySum(attributes), {logits, labels, log_sum_exp}, {Output({})});
  cases.Add(ops::kCrossEntropyBackward(attributes),
            {Tensor({}, {0.37}), logits, labels, log_sum_exp},
            {Output(logits.shape).Within(logits.logical_shape, logits.start)});
  cases.Add(ops::kCountLabels(attributes), {labels}, {Output({}, kI64)});
  for (const double smoothing : {0.0, 0.1}) {
    const ops::CrossEntropy smoothed = {ignored, smoothing};
    cases.Add(ops::kCrossEntropyTokens(smoothed), {logits, labels, log_sum_exp},
              {Output(labels.shape)});
    cases.Add(ops::kCrossEntropyBackward(smoothed),
              {cases.Floats(labels.shape), logits, labels, log_sum_exp},
              {Output(logits.shape).Within(logits.logical_shape, logits.start)});
  }
}

void AddFactors(CaseList& cases) {
  for (const double squared_norm : {0.0, 4.0, 50.0, kNotANumber, kInfinite}) {
    cases.Add(ops::kUpdateFactors({.clip_norm = 2.1}),
              {Tensor({1}, {squared_norm}), Tensor({1}, {0})}, {Output({2})});
  }
  cases.Add(ops::kUpdateFactors({}), {Tensor({1}, {1e6}), Tensor({1}, {2})}, {Output({2})});
}

// Row 1 is meant to be used. Row 0 would spoil any result.
TestTensor Settings() {
  const ops::UpdateSettings settings = {.rate = 0.05,
                                        .weight_decay = 0.1,
                                        .shrink = 1 - 0.05 * 0.1,
                                        .beta1 = 0.9,
                                        .one_minus_beta1 = 0.1,
                                        .beta2 = 0.999,
                                        .one_minus_beta2 = 0.001,
                                        .eps = 1e-2,
                                        .step_size = 0.05 / 0.19,
                                        .deviation_scale = 22,
                                        .scheduled_rate = 0.1,
                                        .lr_scale = 0.5,
                                        .first_correction = 0.19};
  const auto row = std::bit_cast<std::array<float, ops::kFloatsInUpdateSettings>>(settings);
  std::vector<double> values(row.size(), 1000);
  values.insert(values.end(), row.begin(), row.end());
  return Tensor({2, ops::kFloatsInUpdateSettings}, values);
}

void AddUpdates(CaseList& cases, int64_t count, double skip) {
  const std::vector<TestTensor> inputs = {Tensor({2}, {0.7, skip}), Settings(),
                                          cases.Floats({count})};
  const TestTensor variable = cases.Floats({count});
  cases.Add(ops::kSgdUpdate({.row = 1}), inputs, {variable});
  for (const bool variant : {false, true}) {
    cases.Add(ops::kSgdUpdate({.row = 1, .nesterov = variant, .velocity = {1}}), inputs,
              {variable, cases.Floats({count})});
    cases.Add(ops::kAdamWUpdate({.row = 1, .coupled_decay = variant}), inputs,
              {variable, cases.Floats({count}), cases.Floats({count}, 0, 0.001)});
  }
}

}  // namespace

void AddLossCases(CaseList& cases) {
  for (const DType dtype : {kI32, kI64}) {
    const TestTensor labels = cases.Integers({3, 17}, dtype, 0, 21);
    AddCrossEntropy(cases, cases.Floats({3, 17, 21}), labels, -100);
    AddCrossEntropy(cases, cases.Floats({3, 17, 21}), labels, static_cast<int>(labels.values[0]));
    AddCrossEntropy(cases, cases.Floats({3, 17, 8}).Within({3, 17, 21}, {0, 0, 7}), labels, -100);
    AddCrossEntropy(cases, cases.Floats({3, 17, 0}).Within({3, 17, 21}, {0, 0, 21}), labels, -100);
    AddCrossEntropy(cases, cases.Floats({0, 5}), cases.Integers({0}, dtype, 0, 1), -100);
    AddCrossEntropy(cases, cases.Floats({4, 5}), Tensor({4}, {1, -100, 5, 4}, dtype), -100);
    AddCrossEntropy(cases, cases.Floats({4, 5}), Tensor({4}, {1, -100, -1, 4}, dtype), -100);
    // Few distinct logits, so that many rows have ties.
    for (const int64_t classes : {3, 37}) {
      cases.Add(ops::kCountCorrect({.ignore_index = 1}),
                {cases.Integers({1500, classes}, kF32, 0, classes),
                 cases.Integers({1500}, dtype, -1, classes + 1)},
                {Output({}, kI64)});
    }
  }
  AddCrossEntropy(cases, cases.Floats({7, 4001}), cases.Integers({7}, kI64, 0, 4001), -100);
  cases.Add(ops::kCrossEntropyTokens({.ignore_index = -100}),
            {Tensor({1, 3}, {-kInfinite, 1, 2}), Tensor({1}, {1}, kI64), Tensor({1, 1}, {3})},
            {Output({1})});
  for (const double count : {0, 768}) {
    cases.Add(ops::kMeanDivisor, {Tensor({}, {count}, kI64)}, {Output({})});
  }
}

void AddTrainingCases(CaseList& cases) {
  cases.Add(ops::kReadFault, {}, {Output({})});
  cases.Add(ops::kReadFault, {}, {Output({})}).fault = {3, 0};
  cases.Add(ops::kSquaredNorm, {cases.Floats({3, 7}), cases.Floats({0}), cases.Floats({})},
            {Output({3})});
  cases.Add(ops::kSquaredNorm,
            {cases.Floats({37}), Tensor({300'000}, std::vector<double>(300'000, 0.1))},
            {Output({2})});
  AddFactors(cases);
  for (const int64_t count : Shape{0, 37, kManyElements}) AddUpdates(cases, count, 0);
  AddUpdates(cases, 37, 1);
}

}  // namespace troupe
