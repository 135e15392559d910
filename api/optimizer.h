#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "api/tensor.h"

namespace troupe::api {

// The rate rises to `lr` over the warm-up, stays there for `stable_steps`, and then decays to reach
// `final_lr` at `decay_steps`.
struct Schedule {
  enum Decay : uint8_t { kNone, kCosine, kLinear, kSqrt };

  int64_t warmup_steps = 0;
  Decay decay = kNone;
  double final_lr = 0;
  int64_t decay_steps = 0;
  int64_t stable_steps = 0;
};

struct SgdOptions {
  double lr = 0.01;
  double momentum = 0;
  double weight_decay = 0;
  double clip_norm = 0;  // Of all gradients together. 0: no limit.
  Schedule schedule;
  bool nesterov = false;
};

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  double clip_norm = 0;
  Schedule schedule;
};

struct MuonOptions {
  enum AdjustLr : uint8_t { kOriginal, kMatchRmsAdamW };

  double lr = 1e-3;
  double momentum = 0.95;
  bool nesterov = true;
  double weight_decay = 0;
  AdjustLr adjust_lr = kOriginal;
  int ns_steps = 5;
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
  double eps = 1e-7;
  double clip_norm = 0;
  Schedule schedule;
};

struct OptimizerState;

// A handle, like a tensor. Eager steps and those of graphs share its moments and its count of
// steps.
class Optimizer {
 public:
  static Optimizer sgd(const Tensors& parameters, const SgdOptions& options = {});
  static Optimizer adamw(const Tensors& parameters, const AdamWOptions& options = {});
  // Adds the decay to the gradient, as torch.optim.Adam does.
  static Optimizer adam(const Tensors& parameters, const AdamWOptions& options = {});
  // Takes only matrices.
  static Optimizer muon(const Tensors& parameters, const MuonOptions& options = {});

  // A new optimiser with a group of parameters for each of `groups`, which must have made no step
  // and share no parameter. All gradients are clipped together, so those that have a `clip_norm`
  // must agree on it.
  static Optimizer combine(const std::vector<Optimizer>& groups);

  // Keeps an exponential moving average of each parameter, which starts with its next update.
  absl::Status keep_average(double decay = 0.999) const;
  // A copy of that. Until the first update it is the parameter's own value.
  Tensor average(const Tensor& parameter) const;

  // Updates, in place, each parameter that has a gradient, unless some gradient is not finite.
  absl::Status step() const;
  void zero_grad() const;
  int64_t steps() const;

  // The moments and the count of steps, as safetensors, for an optimiser of the same kind with the
  // same list of parameters in any layout. Dropout goes on from the loaded step too.
  absl::Status save(const std::string& path) const;
  absl::Status load(const std::string& path) const;

  // None of these compiles anything. Groups are numbered from 0, and the first sets group 0's rate.
  void set_lr(double lr) const;
  absl::Status set_group_lr(size_t group, double lr) const;
  absl::Status set_weight_decay(const Tensor& parameter, double weight_decay) const;
  absl::Status set_lr_scale(const Tensor& parameter, double scale) const;

  // For the library.
  OptimizerState& state() const { return *state_; }

 private:
  explicit Optimizer(const Tensors& parameters);

  std::shared_ptr<OptimizerState> state_;
};

}  // namespace troupe::api
