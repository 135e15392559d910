// The gradient norm and the optimisers.
#pragma once

#include <cstdint>

#include "job/kinds/op.h"

namespace troupe::ops {

// x... -> [inputs]: the sum of squares of each.
inline constexpr Kind<Plain> kSquaredNorm("squared_norm");

// What the update of one variable needs in one step. The host works it out, so no plan depends on a
// learning rate, a schedule or any other of these numbers.
struct UpdateSettings {
  float rate = 0;  // The scheduled learning rate, times the variable's `lr_scale`.
  float weight_decay = 0;
  float shrink = 1;  // `1 - rate * weight_decay`.
  // The weights of the old average and of the new gradient. The second has its own field because
  // 1 - 0.999F is 1e-5 off. Momentum is `beta1`.
  float beta1 = 0;
  float one_minus_beta1 = 1;
  float beta2 = 0;
  float one_minus_beta2 = 1;
  float eps = 0;
  float step_size = 0;        // `rate / (1 - beta1^s)` in step s, counted from 1.
  float deviation_scale = 1;  // `1 / sqrt(1 - beta2^s)`.
  float average_rate = 0;     // `1 - decay` of the weights' moving average.
  // A GPU derives the rate, `shrink` and `step_size` from these in float32. The fields above come
  // from doubles, and using them would change the last bit of its stored runs.
  float scheduled_rate = 0;
  float lr_scale = 1;
  float first_correction = 1;  // `1 - beta1^s`.
};
inline constexpr int64_t kFloatsInUpdateSettings = sizeof(UpdateSettings) / sizeof(float);

struct ReadSettings {
  int64_t rows = 0;
};
// -> settings [rows, kFloatsInUpdateSettings]: an UpdateSettings for each of the job's variables.
// The host copies them in.
inline constexpr Kind<ReadSettings> kReadSettings("read_settings");

// What depends on the gradients. It stays in device memory, so the host never waits for their norm.
struct UpdateFactors {
  float gradient_scale = 1;  // `min(1, clip_norm / (norm + 1e-6))`.
  float skip = 0;            // 1 after a fault or if the norm is not finite: nothing may change.
};
inline constexpr int64_t kFloatsInUpdateFactors = sizeof(UpdateFactors) / sizeof(float);

struct Clipping {
  double clip_norm = 0;  // 0: no clipping.
};
// squared norm, faults -> factors [kFloatsInUpdateFactors].
inline constexpr Kind<Clipping> kUpdateFactors("update_factors");

// An update works in place, so in a graph its outputs are also its last inputs. With `bf16_copy` it
// also writes the new variable there, unless it skips.
struct Sgd {
  int64_t row = 0;  // Of the settings.
  bool nesterov = false;
  OptionalOutput velocity;
  OptionalOutput bf16_copy;
};
// factors, settings, gradient -> variable, [velocity], [bf16_copy], as `torch.optim.SGD`.
inline constexpr Kind<Sgd> kSgdUpdate("sgd_update");

struct AdamW {
  int64_t row = 0;             // Of the settings.
  bool coupled_decay = false;  // The decay is added to the gradient, as in `torch.optim.Adam`.
  OptionalOutput bf16_copy;
};
// factors, settings, gradient -> variable, first moment, second moment, [bf16_copy], as
// `torch.optim.AdamW`.
inline constexpr Kind<AdamW> kAdamWUpdate("adamw_update");

// The position of the variable among the inputs of an update's node.
inline constexpr int kUpdatedInput = 3;

// variable -> its BF16 copy. The plan's prologue makes it, and the update keeps it current.
inline constexpr Kind<Plain> kBF16Copy("bf16_copy");

}  // namespace troupe::ops
