#pragma once

#include <cmath>
#include <cstdint>

#include "job/kinds/op.h"
#include "job/kinds/training.h"
#include "runtime/device/random.h"

namespace troupe {

// The output of `update_factors`, which the optimisers' kernels read.
struct UpdateFactors {
  float learning_rate;
  float gradient_scale;
  float skip;               // 1 or 0.
  float first_correction;   // 1 - beta1^s.
  float second_correction;  // 1 - beta2^s.
};

// The attributes of `update_factors`. Plain data, so that a GPU kernel can take it by value.
struct UpdateRule : ops::UpdateSchedule {
  static UpdateRule From(const Op& op) { return {op.As<ops::UpdateSchedule>()}; }

  // `number` counts steps from 1.
  TROUPE_HOST_DEVICE double LearningRate(double number) const {
    constexpr double kPi = 3.14159265358979323846;
    const auto warmup = static_cast<double>(warmup_steps);
    const auto end = static_cast<double>(decay_steps);
    if (number <= warmup) return learning_rate * number / warmup;
    if (decay == Decay::kNone) return learning_rate;
    if (number >= end) return final_learning_rate;
    const double progress = (number - warmup) / (end - warmup);
    const double left = decay == Decay::kCosine ? (1 + cos(kPi * progress)) / 2 : 1 - progress;
    return final_learning_rate + (learning_rate - final_learning_rate) * left;
  }

  // `step` is Launch::step, which counts from 0.
  TROUPE_HOST_DEVICE UpdateFactors FactorsAt(int64_t step, double squared_norm,
                                             float faults) const {
    const auto number = static_cast<double>(step + 1);
    const double clip = clip_norm > 0 ? clip_norm / (sqrt(squared_norm) + 1e-6) : 1;
    const bool skips = faults != 0 || !std::isfinite(squared_norm);
    return {static_cast<float>(LearningRate(number)), static_cast<float>(clip < 1 ? clip : 1),
            skips ? 1.0F : 0.0F, static_cast<float>(1 - pow(beta1, number)),
            static_cast<float>(1 - pow(beta2, number))};
  }
};

}  // namespace troupe
