// Muon, as ordinary ops. The momentum and the weights are updated wherever their shards lie. In
// between, each whole matrix goes to one rank, its owner, which orthogonalises it.

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "job/kinds/elementwise.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"
#include "job/ops/checks.h"
#include "job/optimizers/require.h"
#include "job/optimizers/rule.h"
#include "job/optimizers/update.h"

namespace troupe {
namespace {

using Settings = ops::UpdateSettings;

constexpr int kMostIterations = 99;  // As in PyTorch.

// In proportion to the FLOPs of one iteration.
double CostOf(const Update* update) {
  const auto shorter = static_cast<double>(std::ranges::min(update->shape()));
  const auto longer = static_cast<double>(std::ranges::max(update->shape()));
  return shorter * shorter * (2 * longer + shorter);
}

// The layout of a matrix that one member of a placement holds whole.
Layout OwnedBy(Graph& graph, const Placement* placement, size_t member) {
  if (placement->ranks().size() > 1) {
    const int rank = placement->ranks()[member];
    placement = graph.Intern({absl::StrCat("rank ", rank), {rank}, {1}});
  }
  return Layout::Uniform(placement, Sbp::Broadcast());
}

class Muon final : public Rule {
 public:
  explicit Muon(proto::Muon muon) : muon_(std::move(muon)) {
    if (!muon_.has_momentum()) muon_.set_momentum(0.95);
    if (!muon_.has_nesterov()) muon_.set_nesterov(true);
    if (!muon_.has_ns_steps()) muon_.set_ns_steps(5);
    if (!muon_.has_eps()) muon_.set_eps(1e-7);
    if (muon_.ns_coefficients().empty()) {
      for (const double value : {3.4445, -4.775, 2.0315}) muon_.add_ns_coefficients(value);
    }
  }

  absl::Status CheckSettings() const override {
    TROUPE_RETURN_IF_ERROR(RequireNonNegative("lr", muon_.lr()));
    TROUPE_RETURN_IF_ERROR(RequireRate("momentum", muon_.momentum()));
    if (muon_.ns_steps() < 0 || muon_.ns_steps() > kMostIterations) {
      return Refusal("ns_steps must be from 0 to ", kMostIterations, ", not ", muon_.ns_steps());
    }
    const auto is_finite = [](double value) { return std::isfinite(value); };
    if (muon_.ns_coefficients_size() != 3 ||
        !std::ranges::all_of(muon_.ns_coefficients(), is_finite)) {
      return Refusal("ns_coefficients must be three finite numbers");
    }
    if (!proto::Muon::AdjustLr_IsValid(muon_.adjust_lr())) {
      return Refusal("adjust_lr must be ORIGINAL or MATCH_RMS_ADAMW");
    }
    // Otherwise a gradient of zeros would be divided by 0.
    if (!std::isnormal(static_cast<float>(muon_.eps())) || muon_.eps() < 0) {
      return Refusal("eps must be above 0 in float32, not ", muon_.eps());
    }
    return RequireNonNegative("weight_decay", muon_.weight_decay());
  }

  absl::Status CheckShape(const Shape& shape) const override {
    if (shape.size() == 2) return absl::OkStatus();
    return Refusal("Muon takes only matrices, but its shape is ", ToString(shape),
                   "; give it to a group with another optimiser");
  }

  Hyperparameters hyperparameters() const override {
    return {.lr = muon_.lr(), .weight_decay = muon_.weight_decay(), .beta1 = muon_.momentum()};
  }

  std::vector<std::string_view> state_names() const override { return {"momentum"}; }

  // All ranks follow one order of ops, so they work at the same time only if each has its matrix
  // before any result is sent back. Matrices therefore go in rounds of one for each rank. Sorting
  // them puts those of like cost in one round.
  void Emit(std::span<Update> updates) const override {
    std::vector<Update*> sorted;
    for (Update& update : updates) sorted.push_back(&update);
    std::ranges::stable_sort(sorted, std::greater(), CostOf);
    const size_t ranks = updates[0].layout().placement->ranks().size();
    for (size_t first = 0; first < sorted.size(); first += ranks) {
      EmitRound(std::span(sorted).subspan(first, std::min(ranks, sorted.size() - first)));
    }
  }

 private:
  void EmitRound(std::span<Update* const> round) const {
    ValueIds matrices;
    for (Update* update : round) {
      const Layout owner =
          OwnedBy(update->builder().graph(), update->layout().placement, matrices.size());
      matrices.push_back(update->builder().Reshard(
          Direction(*update), owner,
          absl::StrCat("Muon orthogonalises ", update->name(), " on one rank")));
    }
    for (size_t index = 0; index < round.size(); ++index) {
      matrices[index] = Orthogonalize(*round[index], matrices[index]);
    }
    for (size_t index = 0; index < round.size(); ++index) {
      Update& update = *round[index];
      matrices[index] = update.builder().Reshard(
          matrices[index], update.layout(),
          absl::StrCat("Muon has orthogonalised ", update.name(), " on one rank"));
    }
    for (size_t index = 0; index < round.size(); ++index) Apply(*round[index], matrices[index]);
  }

  // Updates the momentum, and returns what is to be orthogonalised.
  ValueId Direction(Update& update) const {
    const ValueId old_weight = update.Setting(&Settings::beta1);
    const ValueId new_weight = update.Setting(&Settings::one_minus_beta1);
    const ValueId share = update.Emit(ops::kMul, {update.ClippedGradient(), new_weight});
    const auto blend = [&](ValueId momentum) {
      return update.Emit(ops::kAdd, {update.Emit(ops::kMul, {momentum, old_weight}), share});
    };
    const ValueId momentum = blend(update.state(0));
    const ValueId direction = muon_.nesterov() ? blend(momentum) : momentum;
    update.SetState(update.state(0), momentum);
    return direction;
  }

  // The Newton-Schulz iteration X = aX + (bA + cAA)X, where A = XX'. For a tall matrix it is the
  // transpose of that, so that A is the smaller square and nothing has to be transposed in memory.
  ValueId Orthogonalize(Update& update, ValueId x) const {
    const auto scale = [&](ValueId value, double factor) {
      return update.Emit(ops::kScale({factor}), {value});
    };
    const ValueId squares = update.Emit(ops::kSum({{0, 1}}), {update.Emit(ops::kMul, {x, x})});
    const ValueId norm = update.Emit(ops::kSqrt, {squares});
    const ValueId eps = update.Constant(muon_.eps(), x);
    const ValueId is_tiny = update.Emit(ops::kLess, {norm, eps});
    x = update.Emit(ops::kDiv, {x, update.Emit(ops::kWhere, {is_tiny, eps, norm})});

    const bool tall = update.shape()[0] > update.shape()[1];
    for (int iteration = 0; iteration < muon_.ns_steps(); ++iteration) {
      const ValueId gram =
          update.Emit(ops::kMatmul({.transpose_a = tall, .transpose_b = !tall}), {x, x});
      const ValueId squared = update.Emit(ops::kMatmul({}), {gram, gram});
      const ValueId factor = update.Emit(ops::kAdd, {scale(gram, muon_.ns_coefficients(1)),
                                                     scale(squared, muon_.ns_coefficients(2))});
      const ValueId product = tall ? update.Emit(ops::kMatmul({}), {x, factor})
                                   : update.Emit(ops::kMatmul({}), {factor, x});
      x = update.Emit(ops::kAdd, {scale(x, muon_.ns_coefficients(0)), product});
    }
    return scale(x, RateFactor(update.shape()));
  }

  double RateFactor(const Shape& shape) const {
    const auto rows = static_cast<double>(shape[0]);
    const auto columns = static_cast<double>(std::max<int64_t>(shape[1], 1));
    return muon_.adjust_lr() == proto::Muon::MATCH_RMS_ADAMW
               ? 0.2 * std::sqrt(std::max(rows, columns))
               : std::sqrt(std::max(1.0, rows / columns));
  }

  static void Apply(Update& update, ValueId direction) {
    const ValueId rate = update.Setting(&Settings::rate);
    const ValueId shrink = update.Setting(&Settings::shrink);
    const ValueId shrunk = update.Emit(ops::kMul, {update.Weights(), shrink});
    const ValueId change = update.Emit(ops::kMul, {direction, rate});
    update.SetWeights(update.Emit(ops::kSub, {shrunk, change}));
  }

  proto::Muon muon_;  // With its defaults filled in.
};

}  // namespace

std::unique_ptr<Rule> MuonRule(const proto::Muon& muon) { return std::make_unique<Muon>(muon); }

}  // namespace troupe
