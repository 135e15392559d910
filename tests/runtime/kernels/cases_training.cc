// Cases for losses and optimisers.

#include "tests/runtime/kernels/case_list.h"

namespace troupe {
namespace {

using enum DType;

void AddCrossEntropy(CaseList& cases, const TestTensor& logits, const TestTensor& labels,
                     int64_t ignored) {
  Shape rows = logits.shape;
  rows.back() = 1;
  const TestTensor log_sum_exp = cases.Floats(rows, 2, 5);
  const Attributes attributes = {{"ignore_index", ignored}};
  cases.Add("cross_entropy_sum", {logits, labels, log_sum_exp}, {Output({})}, attributes);
  cases.Add("cross_entropy_backward", {Tensor({}, {0.37}), logits, labels, log_sum_exp},
            {Output(logits.shape).Within(logits.logical_shape, logits.start)}, attributes);
  cases.Add("count_labels", {labels}, {Output({}, kI64)}, attributes);
  for (const double smoothing : {0.0, 0.1}) {
    const Attributes smoothed = Attributes(attributes).Set("label_smoothing", smoothing);
    cases.Add("cross_entropy_tokens", {logits, labels, log_sum_exp}, {Output(labels.shape)},
              smoothed);
    cases.Add("cross_entropy_backward", {cases.Floats(labels.shape), logits, labels, log_sum_exp},
              {Output(logits.shape).Within(logits.logical_shape, logits.start)}, smoothed);
  }
}

void AddFactors(CaseList& cases) {
  for (const int decay : {0, 1, 2}) {
    for (const int64_t step : {0, 3, 4, 6, 9, 50}) {
      cases
          .Add("update_factors", {Tensor({}, {static_cast<double>(step)}), Tensor({}, {0})},
               {Output({5})},
               {{"lr", 0.01},
                {"warmup_steps", 4},
                {"decay", decay},
                {"final_lr", 0.001},
                {"decay_steps", 10},
                {"clip_norm", 2.1},
                {"beta1", 0.9},
                {"beta2", 0.9999}})
          .step = step;
    }
  }
  cases.Add("update_factors", {Tensor({}, {1e6}), Tensor({}, {2})}, {Output({5})}, {{"lr", 0.5}});
}

void AddUpdates(CaseList& cases, int64_t count, double skip) {
  const std::vector<TestTensor> inputs = {Tensor({5}, {0.1, 0.7, skip, 0.19, 0.002}),
                                          cases.Floats({count})};
  const TestTensor variable = cases.Floats({count});
  cases.Add("sgd_update", inputs, {variable}, {{"weight_decay", 0.1}, {"lr_scale", 1.0}});
  cases.Add("sgd_update", inputs, {variable, cases.Floats({count})},
            {{"momentum", 0.9}, {"weight_decay", 0.1}, {"lr_scale", 0.5}});
  cases.Add(
      "adamw_update", inputs, {variable, cases.Floats({count}), cases.Floats({count}, 0, 0.001)},
      {{"beta1", 0.9}, {"beta2", 0.999}, {"eps", 1e-2}, {"weight_decay", 0.1}, {"lr_scale", 0.5}});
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
      cases.Add("count_correct",
                {cases.Integers({1500, classes}, kF32, 0, classes),
                 cases.Integers({1500}, dtype, -1, classes + 1)},
                {Output({}, kI64)}, {{"ignore_index", 1}});
    }
  }
  AddCrossEntropy(cases, cases.Floats({7, 4001}), cases.Integers({7}, kI64, 0, 4001), -100);
  cases.Add("cross_entropy_tokens",
            {Tensor({1, 3}, {-kInfinite, 1, 2}), Tensor({1}, {1}, kI64), Tensor({1, 1}, {3})},
            {Output({1})}, {{"ignore_index", -100}});
  for (const double count : {0, 768}) {
    cases.Add("mean_divisor", {Tensor({}, {count}, kI64)}, {Output({})});
  }
}

void AddTrainingCases(CaseList& cases) {
  cases.Add("read_fault", {}, {Output({})});
  cases.Add("read_fault", {}, {Output({})}).fault = {3, 0};
  cases.Add("squared_norm", {cases.Floats({3, 7}), cases.Floats({0}), cases.Floats({})},
            {Output({3})});
  cases.Add("squared_norm",
            {cases.Floats({37}), Tensor({300'000}, std::vector<double>(300'000, 0.1))},
            {Output({2})});
  for (const double norm : {kNotANumber, kInfinite}) {
    cases.Add("update_factors", {Tensor({1}, {norm}), Tensor({1}, {0})}, {Output({5})},
              {{"lr", 0.1}, {"clip_norm", 1.0}});
  }
  AddFactors(cases);
  for (const int64_t count : Shape{0, 37, kManyElements}) AddUpdates(cases, count, 0);
  AddUpdates(cases, 37, 1);
}

}  // namespace troupe
