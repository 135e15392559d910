// SGD and Adam. Each is bound by memory traffic, so each has a kernel that makes one pass.

#include <utility>

#include "job/ops/checks.h"
#include "job/optimizers/require.h"
#include "job/optimizers/rule.h"
#include "job/optimizers/update.h"

namespace troupe {
namespace {

class Sgd final : public Rule {
 public:
  explicit Sgd(proto::Sgd sgd) : sgd_(std::move(sgd)) {}

  absl::Status CheckSettings() const override {
    TROUPE_RETURN_IF_ERROR(RequireNonNegative("lr", sgd_.lr()));
    TROUPE_RETURN_IF_ERROR(RequireNonNegative("momentum", sgd_.momentum()));
    if (sgd_.nesterov() && sgd_.momentum() == 0) return Refusal("nesterov needs a momentum");
    return RequireNonNegative("weight_decay", sgd_.weight_decay());
  }

  Hyperparameters hyperparameters() const override {
    return {.lr = sgd_.lr(), .weight_decay = sgd_.weight_decay(), .beta1 = sgd_.momentum()};
  }

  bool is_elementwise() const override { return true; }

  std::vector<std::string_view> state_names() const override {
    if (sgd_.momentum() == 0) return {};
    return {"velocity"};
  }

  void Emit(std::span<Update> updates) const override {
    for (Update& update : updates) {
      ops::Sgd op = {.row = update.settings_row(), .nesterov = sgd_.nesterov()};
      if (sgd_.momentum() != 0) op.velocity = {1};
      update.EmitKernel(ops::kSgdUpdate(op));
    }
  }

 private:
  proto::Sgd sgd_;
};

class Adam final : public Rule {
 public:
  Adam(const proto::AdamW& adam, bool coupled_decay)
      : numbers_{.lr = adam.lr(),
                 .weight_decay = adam.weight_decay(),
                 .beta1 = adam.has_beta1() ? adam.beta1() : 0.9,
                 .beta2 = adam.has_beta2() ? adam.beta2() : 0.999,
                 .eps = adam.has_eps() ? adam.eps() : 1e-8},
        coupled_decay_(coupled_decay) {}

  absl::Status CheckSettings() const override {
    TROUPE_RETURN_IF_ERROR(RequireNonNegative("lr", numbers_.lr));
    TROUPE_RETURN_IF_ERROR(RequireRate("beta1", numbers_.beta1));
    TROUPE_RETURN_IF_ERROR(RequireRate("beta2", numbers_.beta2));
    TROUPE_RETURN_IF_ERROR(RequireNonNegative("eps", numbers_.eps));
    return RequireNonNegative("weight_decay", numbers_.weight_decay);
  }

  Hyperparameters hyperparameters() const override { return numbers_; }

  bool is_elementwise() const override { return true; }

  std::vector<std::string_view> state_names() const override {
    return {"first_moment", "second_moment"};
  }

  void Emit(std::span<Update> updates) const override {
    for (Update& update : updates) {
      update.EmitKernel(
          ops::kAdamWUpdate({.row = update.settings_row(), .coupled_decay = coupled_decay_}));
    }
  }

 private:
  Hyperparameters numbers_;
  bool coupled_decay_;
};

}  // namespace

std::unique_ptr<Rule> SgdRule(const proto::Sgd& sgd) { return std::make_unique<Sgd>(sgd); }

std::unique_ptr<Rule> AdamRule(const proto::AdamW& adam, bool coupled_decay) {
  return std::make_unique<Adam>(adam, coupled_decay);
}

}  // namespace troupe
