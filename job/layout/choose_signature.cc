#include "job/layout/choose_signature.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "job/layout/reshard.h"

namespace troupe {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// Lower is better, field by field.
struct Cost {
  bool disobeys = false;  // It does not split the factor that the request dictates.
  // A signature that takes its inputs as they are always wins: it is what the job's annotations
  // meant, however small the tensors happen to be.
  bool moves_inputs = false;
  double traffic = 0;
  bool misses_wanted = false;
  int local_changes = 0;

  auto operator<=>(const Cost&) const = default;
};

class AxisChooser {
 public:
  AxisChooser(const SignatureRequest& request, const std::vector<std::vector<Sbps>>& have, int axis)
      : request_(request), have_(have), axis_(axis), parts_(request.placement->mesh()[axis]) {}

  // `earlier` holds the choices for the mesh axes before this one.
  Signature Choose(const std::vector<Signature>& earlier) const {
    if (parts_ == 1) return {Sbps(request_.bytes.size())};
    Sbps current;
    current.reserve(have_.size());
    for (const auto& versions : have_) current.push_back(versions[0][axis_]);
    std::optional<Cost> least;
    Signature best;
    for (Signature& signature :
         LegalSignatures(request_.rule, request_.operands, current, parts_)) {
      const auto clashes = [&](const Signature& other) { return Clash(signature, other); };
      if (std::ranges::any_of(earlier, clashes)) continue;
      if (const Cost cost = CostOf(signature, earlier); !least || cost < *least) {
        least = cost;
        best = std::move(signature);
      }
    }
    return best;
  }

 private:
  // Two factors of a reshape can share an axis, and their cuts would not nest alike on both sides.
  static bool Clash(const Signature& a, const Signature& b) {
    if (a.factor == b.factor) return false;
    for (size_t operand = 0; operand < a.operands.size(); ++operand) {
      if (a.operands[operand].is_split() && b.operands[operand].Splits(a.operands[operand].axis)) {
        return true;
      }
    }
    return false;
  }

  Sbp Even(Sbp entry, int operand) const {
    if (entry.unit > 1 &&
        (*request_.operands.shapes[operand])[entry.axis] / entry.unit % parts_ == 0) {
      entry.unit = 1;
    }
    return entry;
  }

  double Sent(int operand, const Sbp& from, const Sbp& to) const {
    return static_cast<double>(request_.bytes[operand] + 1) *
           Traffic(Even(from, operand), Even(to, operand), parts_);
  }

  void AddInput(int input, const Sbp& needed, Cost& cost) const {
    std::pair<double, int> least = {kNever, 0};
    for (int version = 0; version < have_[input].size(); ++version) {
      const Sbp& has = have_[input][version][axis_];
      // Padding a shard into a partial sum is free now, and the dearest choice later.
      if (has.is_split() && needed.is_partial()) continue;
      const int changes = (Even(has, input) == Even(needed, input) ? 0 : 1) + (version > 0 ? 2 : 0);
      least = std::min(least, {Sent(input, has, needed), changes});
    }
    cost.traffic += least.first;
    cost.local_changes += least.second;
  }

  // How many times its fair share the fullest rank gets. A batch of 1 all goes to one rank.
  double Imbalance(const Signature& signature, const std::vector<Signature>& earlier) const {
    if (signature.factor == Factor::kAbsent) return 1;
    int64_t blocks = signature.blocks;
    for (int axis = 0; axis < earlier.size(); ++axis) {
      if (earlier[axis].factor == signature.factor)
        blocks = DivideRoundingUp(blocks, request_.placement->mesh()[axis]);
    }
    return static_cast<double>(RoundUp(blocks, parts_)) / static_cast<double>(blocks);
  }

  Cost CostOf(const Signature& signature, const std::vector<Signature>& earlier) const {
    const int output = request_.operands.inputs;
    const Sbp& result = signature.operands[output];
    Cost cost;
    int64_t partial_bytes = 0;
    for (int input = 0; input < output; ++input) {
      AddInput(input, signature.operands[input], cost);
      if (signature.operands[input].is_partial()) partial_bytes += request_.bytes[input];
    }
    const bool grows_partial = result.is_partial() && signature.factor == Factor::kAbsent &&
                               !request_.prefers_partial && request_.bytes[output] > partial_bytes;
    cost.moves_inputs = cost.traffic > 0 || grows_partial;
    cost.traffic *= Imbalance(signature, earlier);
    const bool wants = !request_.wanted.empty() && !request_.wanted[axis_].is_any();
    if (wants && request_.required) {
      cost.traffic += Sent(output, result, request_.wanted[axis_]);
    } else if (cost.moves_inputs && result.is_partial()) {
      cost.traffic += Sent(output, result, Sbp::Broadcast());
    }
    cost.misses_wanted = wants && Even(result, output) != Even(request_.wanted[axis_], output);
    const int dictated = request_.dictated.empty() ? Factor::kAbsent : request_.dictated[axis_];
    cost.disobeys = dictated != Factor::kAbsent && dictated != signature.factor;
    return cost;
  }

  const SignatureRequest& request_;
  const std::vector<std::vector<Sbps>>& have_;  // By input, version and mesh axis.
  const int axis_;
  const int64_t parts_;
};

}  // namespace

Sbps SbpOnArrival(const Layout& layout, const Placement* placement) {
  if (layout.placement->mesh() == placement->mesh()) return layout.sbp;
  if (layout.placement->axes() == placement->axes()) return WithoutPartial(layout).sbp;
  return Sbps(placement->axes());
}

ChosenSignature ChooseSignature(const SignatureRequest& request) {
  std::vector<std::vector<Sbps>> have(request.available.size());
  for (size_t input = 0; input < have.size(); ++input) {
    for (const Layout* layout : request.available[input]) {
      have[input].push_back(SbpOnArrival(*layout, request.placement));
    }
  }
  std::vector<Signature> by_axis;
  by_axis.reserve(request.placement->axes());
  for (int axis = 0; axis < request.placement->axes(); ++axis) {
    by_axis.push_back(AxisChooser(request, have, axis).Choose(by_axis));
  }

  ChosenSignature chosen{std::vector<Layout>(request.bytes.size(), {request.placement})};
  for (int axis = 0; axis < by_axis.size(); ++axis) {
    Signature& signature = by_axis[axis];
    if (signature.factor != Factor::kAbsent) {
      // Mesh axes that cut the same factor must deal out the same blocks.
      int64_t blocks = signature.blocks;
      for (const Signature& other : by_axis) {
        if (other.factor == signature.factor) blocks = std::gcd(blocks, other.blocks);
      }
      if (blocks != signature.blocks) {
        signature = SplitSignature(request.rule, request.operands, signature.factor, blocks);
      }
      if (request.rule.factors[signature.factor].reduces_twice) chosen.twice_axes.push_back(axis);
    }
    for (size_t operand = 0; operand < chosen.operands.size(); ++operand) {
      chosen.operands[operand].sbp.push_back(signature.operands[operand]);
    }
  }
  for (size_t operand = 0; operand < chosen.operands.size(); ++operand) {
    chosen.operands[operand] =
        Canonical(std::move(chosen.operands[operand]), *request.operands.shapes[operand]);
  }
  return chosen;
}

const ChosenSignature& SignatureCache::Choose(const SignatureRequest& request) {
  // These bindings stop compiling when a struct gains a field that the key would leave out.
  const auto& [placement, rule, operands, bytes, available, wanted, required, prefers_partial,
               dictated] = request;
  const auto& [factors, linear_in] = rule;
  const auto add_list = [&](const auto& numbers) {
    key_.push_back(std::ssize(numbers));
    for (const int64_t number : numbers) key_.push_back(number);
  };
  const auto add_sbp = [&](const Sbps& sbp) {
    key_.push_back(std::ssize(sbp));
    for (const auto& [kind, axis, unit] : sbp) {
      for (const int64_t number : {static_cast<int64_t>(kind), int64_t{axis}, unit})
        key_.push_back(number);
    }
  };
  key_ = {reinterpret_cast<int64_t>(placement),
          required,
          prefers_partial,
          operands.inputs,
          std::ssize(factors),
          std::ssize(linear_in)};
  add_list(bytes);
  add_sbp(wanted);
  add_list(dictated);
  for (const Shape* shape : operands.shapes) add_list(*shape);
  for (const auto& [axes, reduces_twice, only_on_request] : factors) {
    add_list(axes);
    key_.push_back(reduces_twice);
    key_.push_back(only_on_request);
  }
  for (const std::vector<int>& inputs : linear_in) add_list(inputs);
  for (const std::vector<const Layout*>& layouts : available) {
    key_.push_back(std::ssize(layouts));
    for (const Layout* layout : layouts) {
      key_.push_back(reinterpret_cast<int64_t>(layout->placement));
      add_sbp(layout->sbp);
    }
  }
  const auto [entry, added] = known_.try_emplace(
      std::string(reinterpret_cast<const char*>(key_.data()), key_.size() * sizeof(int64_t)));
  if (added) entry->second = ChooseSignature(request);
  return entry->second;
}

}  // namespace troupe
