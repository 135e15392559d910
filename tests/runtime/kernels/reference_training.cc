// Losses and optimisers.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "job/kinds/losses.h"
#include "job/kinds/step.h"
#include "job/kinds/training.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe::reference {
namespace {

// Calls visit(row, label) for the labels that are not ignored.
void ForEachLabel(const KernelCase& test, size_t input,
                  const std::function<void(int64_t, int64_t)>& visit) {
  const std::vector<double>& labels = test.inputs[input].values;
  for (int64_t row = 0; row < std::ssize(labels); ++row) {
    const auto label = static_cast<int64_t>(labels[row]);
    if (label != test.op.As<ops::CrossEntropy>().ignore_index) visit(row, label);
  }
}

// The probability that a row with `label` should give to the shard's class `column`.
double Target(const KernelCase& test, const Operand& logits, int64_t label, int64_t column) {
  const double smoothing = test.op.As<ops::CrossEntropy>().label_smoothing;
  const double floor = smoothing / static_cast<double>(logits.logical_shape.back());
  return floor + (column + logits.start.back() == label ? 1 - smoothing : 0);
}

void CrossEntropy(KernelCase& test) {
  const TestTensor& logits = test.inputs[0];
  const int64_t classes = logits.shape.back();
  ForEachLabel(test, 1, [&](int64_t row, int64_t label) {
    if (label < 0 || label >= logits.logical_shape.back()) {
      if (test.fault.kernel == 0) test.fault = {KernelCase::kId, label};
      return;
    }
    double& loss = test.outputs[0].values[test.op.Is(ops::kCrossEntropySum) ? 0 : row];
    for (int64_t column = 0; column < classes; ++column) {
      const double target = Target(test, logits, label, column);
      if (target == 0) continue;
      loss += target * (test.inputs[2].values[row] - logits.values[row * classes + column]);
    }
  });
}

void CrossEntropyBackward(KernelCase& test) {
  const TestTensor& logits = test.inputs[1];
  const int64_t classes = logits.shape.back();
  ForEachLabel(test, 2, [&](int64_t row, int64_t label) {
    if (label < 0 || label >= logits.logical_shape.back()) return;
    const double dy = test.inputs[0].values[test.inputs[0].shape.empty() ? 0 : row];
    for (int64_t column = 0; column < classes; ++column) {
      const int64_t i = row * classes + column;
      const double probability = std::exp(logits.values[i] - test.inputs[3].values[row]);
      test.outputs[0].values[i] = dy * (probability - Target(test, logits, label, column));
    }
  });
}

void CountLabels(KernelCase& test) {
  ForEachLabel(test, 0, [&](int64_t, int64_t) { ++test.outputs[0].values[0]; });
}

void CountCorrect(KernelCase& test) {
  const int64_t classes = test.inputs[0].shape.back();
  ForEachLabel(test, 1, [&](int64_t row, int64_t label) {
    const auto first = test.inputs[0].values.begin() + row * classes;
    if (std::max_element(first, first + classes) - first == label) ++test.outputs[0].values[0];
  });
}

void MeanDivisor(KernelCase& test) {
  test.outputs[0].values[0] = std::max(test.inputs[0].values[0], 1.0);
}

void ReadFault(KernelCase& test) { test.outputs[0].values[0] = test.fault.kernel != 0 ? 1 : 0; }

void SquaredNorm(KernelCase& test) {
  for (size_t i = 0; i < test.inputs.size(); ++i) {
    for (const double value : test.inputs[i].values) test.outputs[0].values[i] += value * value;
  }
}

void Factors(KernelCase& test) {
  const double clip_norm = test.op.As<ops::Clipping>().clip_norm;
  const double norm = std::sqrt(test.inputs[0].values[0]);
  test.outputs[0].values = {clip_norm > 0 ? std::min(1.0, clip_norm / (norm + 1e-6)) : 1,
                            test.inputs[1].values[0] != 0 || !std::isfinite(norm) ? 1.0 : 0.0};
}

ops::UpdateSettings SettingsOf(const KernelCase& test, int64_t row) {
  std::array<float, ops::kFloatsInUpdateSettings> fields{};
  std::copy_n(&test.inputs[1].values[row * fields.size()], fields.size(), fields.begin());
  return std::bit_cast<ops::UpdateSettings>(fields);
}

void Sgd(KernelCase& test) {
  const auto& op = test.op.As<ops::Sgd>();
  const ops::UpdateSettings settings = SettingsOf(test, op.row);
  const std::vector<double>& factors = test.inputs[0].values;
  if (factors[1] != 0) return;
  for (size_t i = 0; i < test.inputs[2].values.size(); ++i) {
    double& variable = test.outputs[0].values[i];
    double change = factors[0] * test.inputs[2].values[i] + settings.weight_decay * variable;
    if (op.velocity) {
      double& velocity = test.outputs[1].values[i];
      velocity = settings.beta1 * velocity + change;
      change = op.nesterov ? change + settings.beta1 * velocity : velocity;
    }
    variable -= settings.rate * change;
  }
}

void AdamW(KernelCase& test) {
  const auto& op = test.op.As<ops::AdamW>();
  const ops::UpdateSettings settings = SettingsOf(test, op.row);
  const std::vector<double>& factors = test.inputs[0].values;
  if (factors[1] != 0) return;
  for (size_t i = 0; i < test.inputs[2].values.size(); ++i) {
    double gradient = factors[0] * test.inputs[2].values[i];
    double& variable = test.outputs[0].values[i];
    double& first = test.outputs[1].values[i];
    double& second = test.outputs[2].values[i];
    if (op.coupled_decay) {
      gradient += settings.weight_decay * variable;
    } else {
      variable *= settings.shrink;
    }
    first += settings.one_minus_beta1 * (gradient - first);
    second += settings.one_minus_beta2 * (gradient * gradient - second);
    variable -=
        settings.step_size * first / (std::sqrt(second) * settings.deviation_scale + settings.eps);
  }
}

}  // namespace

Table Losses() {
  return {{ops::kCrossEntropySum, CrossEntropy},
          {ops::kCrossEntropyTokens, CrossEntropy},
          {ops::kCrossEntropyBackward, CrossEntropyBackward},
          {ops::kCountLabels, CountLabels},
          {ops::kCountCorrect, CountCorrect},
          {ops::kMeanDivisor, MeanDivisor}};
}

Table Training() {
  return {{ops::kReadFault, ReadFault},
          {ops::kSquaredNorm, SquaredNorm},
          {ops::kUpdateFactors, Factors},
          {ops::kSgdUpdate, Sgd},
          {ops::kAdamWUpdate, AdamW}};
}

}  // namespace troupe::reference
