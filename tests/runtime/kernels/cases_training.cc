// Cases for losses and optimisers.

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
  using enum ops::UpdateSchedule::Decay;
  for (const auto decay : {kNone, kCosine, kLinear}) {
    for (const int64_t step : {0, 3, 4, 6, 9, 50}) {
      cases
          .Add(ops::kUpdateFactors({.learning_rate = 0.01,
                                    .warmup_steps = 4,
                                    .decay = decay,
                                    .final_learning_rate = 0.001,
                                    .decay_steps = 10,
                                    .clip_norm = 2.1,
                                    .beta1 = 0.9,
                                    .beta2 = 0.9999}),
               {Tensor({}, {static_cast<double>(step)}), Tensor({}, {0})}, {Output({5})})
          .step = step;
    }
  }
  cases.Add(ops::kUpdateFactors({.learning_rate = 0.5}), {Tensor({}, {1e6}), Tensor({}, {2})},
            {Output({5})});
}

void AddUpdates(CaseList& cases, int64_t count, double skip) {
  const std::vector<TestTensor> inputs = {Tensor({5}, {0.1, 0.7, skip, 0.19, 0.002}),
                                          cases.Floats({count})};
  const TestTensor variable = cases.Floats({count});
  cases.Add(ops::kSgdUpdate({.weight_decay = 0.1, .lr_scale = 1.0}), inputs, {variable});
  cases.Add(
      ops::kSgdUpdate({.momentum = 0.9, .weight_decay = 0.1, .lr_scale = 0.5, .velocity = {1}}),
      inputs, {variable, cases.Floats({count})});
  cases.Add(ops::kAdamWUpdate(
                {.beta1 = 0.9, .beta2 = 0.999, .eps = 1e-2, .weight_decay = 0.1, .lr_scale = 0.5}),
            inputs, {variable, cases.Floats({count}), cases.Floats({count}, 0, 0.001)});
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
  for (const double norm : {kNotANumber, kInfinite}) {
    cases.Add(ops::kUpdateFactors({.learning_rate = 0.1, .clip_norm = 1.0}),
              {Tensor({1}, {norm}), Tensor({1}, {0})}, {Output({5})});
  }
  AddFactors(cases);
  for (const int64_t count : Shape{0, 37, kManyElements}) AddUpdates(cases, count, 0);
  AddUpdates(cases, 37, 1);
}

}  // namespace troupe
