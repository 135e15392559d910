#include "job/ops/contraction_order.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iterator>
#include <numeric>
#include <tuple>

namespace troupe {
namespace {

// A bit for each label. There are at most 52 letters and kMaxAxes digits.
using LabelSet = uint64_t;

class Planner {
 public:
  explicit Planner(const Equation& equation) {
    const auto set_of = [&](const std::string& labels) {
      LabelSet set = 0;
      for (const char label : labels) {
        set |= LabelSet{1} << std::distance(equation.sizes.begin(), equation.sizes.find(label));
      }
      return set;
    };
    for (const auto& [label, size] : equation.sizes) sizes_.push_back(static_cast<double>(size));
    for (const std::string& labels : equation.operands) operands_.push_back(set_of(labels));
    output_ = set_of(equation.output);
  }

  // Finds the cheapest way to multiply each subset of the operands, smaller ones first.
  ContractionOrder Optimal() const {
    const unsigned all = (1U << operands_.size()) - 1;
    std::vector<Subset> subsets(all + 1);
    for (unsigned members = 1; members <= all; ++members) {
      Subset& subset = subsets[members];
      subset.labels = LabelsOf(members) & (LabelsOf(all ^ members) | output_);
      for (unsigned part = (members - 1) & members; part > 0; part = (part - 1) & members) {
        const Subset& a = subsets[part];
        const Subset& b = subsets[members ^ part];
        const Cost cost = {a.cost.too_wide || b.cost.too_wide || TooWide(subset.labels),
                           a.cost.work + b.cost.work + Elements(a.labels | b.labels)};
        if (subset.first_part != 0 && subset.cost < cost) continue;
        subset.cost = cost;
        subset.first_part = part;
      }
    }
    ContractionOrder order;
    Append(subsets, all, order);
    return order;
  }

  // Always multiplies the pair that frees the most memory.
  ContractionOrder Greedy() const {
    std::vector<LabelSet> tensors = operands_;
    std::vector<int> left(tensors.size());
    std::iota(left.begin(), left.end(), 0);
    ContractionOrder order;
    while (left.size() > 1) {
      // The labels that at least one, two and three of the tensors have.
      LabelSet once = 0;
      LabelSet twice = 0;
      LabelSet thrice = 0;
      for (const int tensor : left) {
        thrice |= twice & tensors[tensor];
        twice |= once & tensors[tensor];
        once |= tensors[tensor];
      }
      const auto product = [&](LabelSet a, LabelSet b) {
        return ((a | b) & output_) | (a & b & thrice) | ((a ^ b) & twice);
      };
      const auto score = [&](std::pair<int, int> pair) {
        const LabelSet a = tensors[pair.first];
        const LabelSet b = tensors[pair.second];
        return std::tuple(TooWide(product(a, b)),
                          Elements(product(a, b)) - Elements(a) - Elements(b), Elements(a | b));
      };
      std::vector<std::pair<int, int>> pairs;
      for (size_t second = 1; second < left.size(); ++second) {
        for (size_t first = 0; first < second; ++first)
          pairs.emplace_back(left[first], left[second]);
      }
      const auto [a, b] = order.emplace_back(std::ranges::min(pairs, {}, score));
      std::erase(left, a);
      std::erase(left, b);
      left.push_back(static_cast<int>(tensors.size()));
      tensors.push_back(product(tensors[a], tensors[b]));
    }
    return order;
  }

 private:
  struct Cost {
    bool too_wide = false;
    double work = 0;

    auto operator<=>(const Cost&) const = default;
  };

  struct Subset {
    LabelSet labels = 0;  // Of its product.
    Cost cost;
    unsigned first_part = 0;  // None for a single operand.
  };

  static bool TooWide(LabelSet labels) { return std::popcount(labels) > kMaxAxes; }

  double Elements(LabelSet labels) const {
    double elements = 1;
    for (; labels != 0; labels &= labels - 1) elements *= sizes_[std::countr_zero(labels)];
    return elements;
  }

  LabelSet LabelsOf(unsigned members) const {
    LabelSet labels = 0;
    for (; members != 0; members &= members - 1) labels |= operands_[std::countr_zero(members)];
    return labels;
  }

  // Returns the number of the members' product.
  int Append(const std::vector<Subset>& subsets, unsigned members, ContractionOrder& order) const {
    const unsigned part = subsets[members].first_part;
    if (part == 0) return std::countr_zero(members);
    const int first = Append(subsets, part, order);
    const int second = Append(subsets, members ^ part, order);
    order.emplace_back(first, second);
    return static_cast<int>(operands_.size() + order.size()) - 1;
  }

  std::vector<double> sizes_;
  std::vector<LabelSet> operands_;
  LabelSet output_ = 0;
};

}  // namespace

ContractionOrder ChooseContractionOrder(const Equation& equation) {
  constexpr size_t kMostForOptimal = 8;  // The search takes 3^n steps.
  const Planner planner(equation);
  return equation.operands.size() <= kMostForOptimal ? planner.Optimal() : planner.Greedy();
}

}  // namespace troupe
