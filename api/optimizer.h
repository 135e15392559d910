#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "api/tensor.h"

namespace troupe::api {

// The rate rises to `lr` over the warm-up, and then decays to reach `final_lr` at `decay_steps`.
struct Schedule {
  enum Decay : uint8_t { kNone, kCosine, kLinear };

  int64_t warmup_steps = 0;
  Decay decay = kNone;
  double final_lr = 0;
  int64_t decay_steps = 0;
};

struct SgdOptions {
  double lr = 0.01;
  double momentum = 0;
  double weight_decay = 0;
  double clip_norm = 0;  // Of all gradients together. 0: no limit.
  Schedule schedule;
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

struct OptimizerState;

// A handle, like a tensor. Eager steps and those of graphs share its moments and its count of
// steps.
class Optimizer {
 public:
  static Optimizer sgd(const Tensors& parameters, const SgdOptions& options = {});
  static Optimizer adamw(const Tensors& parameters, const AdamWOptions& options = {});

  // Updates, in place, each parameter that has a gradient, unless some gradient is not finite.
  absl::Status step() const;
  void zero_grad() const;
  int64_t steps() const;

  // The moments and the count of steps, as safetensors, for an optimiser of the same kind with the
  // same list of parameters in any layout. Dropout goes on from the loaded step too.
  absl::Status save(const std::string& path) const;
  absl::Status load(const std::string& path) const;

  // A graph is compiled again after any of these, so use a schedule for a rate that keeps changing.
  void set_lr(double lr) const;
  absl::Status set_weight_decay(const Tensor& parameter, double weight_decay) const;
  absl::Status set_lr_scale(const Tensor& parameter, double scale) const;

  // For the library.
  OptimizerState& state() const { return *state_; }

 private:
  explicit Optimizer(const Tensors& parameters);

  std::shared_ptr<OptimizerState> state_;
};

}  // namespace troupe::api
