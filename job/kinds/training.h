// The gradient norm and the optimisers.
#pragma once

#include <cstdint>

#include "job/kinds/op.h"

namespace troupe::ops {

// x... -> [inputs]: the sum of squares of each.
inline constexpr Kind<Plain> kSquaredNorm("squared_norm");

// The learning rate follows `Schedule` in job/job.proto.
struct UpdateSchedule {
  enum class Decay : uint8_t { kNone, kCosine, kLinear };  // As in the job schema.

  double learning_rate = 0;
  int64_t warmup_steps = 0;
  Decay decay = Decay::kNone;
  double final_learning_rate = 0;
  int64_t decay_steps = 0;
  double clip_norm = 0;  // 0: no clipping.
  double beta1 = 0;
  double beta2 = 0;
};
// squared norm, faults -> factors [5]. They stay in device memory, so that the host never waits for
// the gradient norm. For step s, counted from 1, they are:
//   the learning rate;
//   the gradients' multiplier, `min(1, clip_norm / (norm + 1e-6))`;
//   1 if `faults` is not 0 or the norm is not finite, which skips the update;
//   `1 - beta1^s` and `1 - beta2^s`.
inline constexpr Kind<UpdateSchedule> kUpdateFactors("update_factors");

// An update works in place, so in a graph its outputs are also its last inputs. With `bf16_copy` it
// also writes the new variable there, unless it skips.
struct Sgd {
  double momentum = 0;
  double weight_decay = 0;
  double lr_scale = 1;
  OptionalOutput velocity;
  OptionalOutput bf16_copy;
};
// factors, gradient -> variable, [velocity], [bf16_copy], as `torch.optim.SGD`.
inline constexpr Kind<Sgd> kSgdUpdate("sgd_update");

struct AdamW {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  double lr_scale = 1;
  OptionalOutput bf16_copy;
};
// factors, gradient -> variable, first moment, second moment, [bf16_copy], as `torch.optim.AdamW`.
inline constexpr Kind<AdamW> kAdamWUpdate("adamw_update");

// variable -> its BF16 copy. The plan's prologue makes it, and the update keeps it current.
inline constexpr Kind<Plain> kBF16Copy("bf16_copy");

}  // namespace troupe::ops
