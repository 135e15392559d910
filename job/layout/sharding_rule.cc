#include "job/layout/sharding_rule.h"

#include <algorithm>
#include <numeric>

namespace troupe {
namespace {

// The numbers of blocks worth cutting a factor into.
std::vector<int64_t> BlockCounts(const Factor& factor, const OperandShapes& operands,
                                 std::span<const Sbp> current, int64_t parts) {
  const int counted = factor.reduces_twice ? operands.inputs : static_cast<int>(factor.axes.size());
  int64_t finest = 0;
  int64_t largest = 0;
  for (int operand = 0; operand < counted; ++operand) {
    if (factor.axes[operand] == Factor::kAbsent) continue;
    const int64_t size = (*operands.shapes[operand])[factor.axes[operand]];
    if (size == 0) return {};
    finest = std::gcd(finest, size);
    largest = std::max(largest, size);
  }
  std::vector<int64_t> counts;
  for (int input = 0; input < operands.inputs; ++input) {
    if (!current[input].Splits(factor.axes[input])) continue;
    const int64_t blocks = (*operands.shapes[input])[factor.axes[input]] / current[input].unit;
    const bool even = blocks % parts == 0 && finest % parts == 0;
    if (finest % blocks == 0 && !even) counts.push_back(blocks);
  }
  // Fewer blocks than ranks would idle ranks for no reason of the user's.
  if ((finest == largest || finest >= parts) && std::ranges::count(counts, finest) == 0) {
    counts.push_back(finest);
  }
  return counts;
}

}  // namespace

std::vector<Factor> FactorsOf(std::span<const std::string> labels) {
  std::vector<Factor> factors;
  std::string seen;
  for (size_t operand = 0; operand < labels.size(); ++operand) {
    for (int axis = 0; axis < labels[operand].size(); ++axis) {
      const char label = labels[operand][axis];
      if (label == '_') continue;
      if (seen.find(label) == std::string::npos) {
        seen += label;
        factors.push_back({std::vector<int>(labels.size(), Factor::kAbsent)});
      }
      factors[seen.find(label)].axes[operand] = axis;
    }
  }
  return factors;
}

std::string AxisLabels(size_t axes) {
  std::string labels(axes, 'A');
  std::iota(labels.begin(), labels.end(), 'A');
  return labels;
}

Signature SplitSignature(const ShardingRule& rule, const OperandShapes& operands, int factor,
                         int64_t blocks) {
  Signature signature{.factor = factor, .blocks = blocks};
  signature.operands.reserve(operands.shapes.size());
  for (int operand = 0; operand < operands.shapes.size(); ++operand) {
    const int axis = rule.factors[factor].axes[operand];
    if (axis == Factor::kAbsent) {
      signature.operands.push_back(operand < operands.inputs ? Sbp::Broadcast() : Sbp::Partial());
    } else {
      const int64_t unit = (*operands.shapes[operand])[axis] / blocks;
      signature.operands.push_back(Sbp::Split(axis, std::max<int64_t>(unit, 1)));
    }
  }
  return signature;
}

std::vector<Signature> LegalSignatures(const ShardingRule& rule, const OperandShapes& operands,
                                       std::span<const Sbp> current, int64_t parts) {
  std::vector<Signature> signatures = {{Sbps(operands.shapes.size())}};
  for (int factor = 0; factor < rule.factors.size(); ++factor) {
    if (rule.factors[factor].only_on_request) continue;
    for (const int64_t blocks : BlockCounts(rule.factors[factor], operands, current, parts)) {
      signatures.push_back(SplitSignature(rule, operands, factor, blocks));
    }
  }
  for (const std::vector<int>& inputs : rule.linear_in) {
    Signature signature{Sbps(operands.inputs)};
    for (const int input : inputs) signature.operands[input] = Sbp::Partial();
    signature.operands.resize(operands.shapes.size(), Sbp::Partial());
    signatures.push_back(std::move(signature));
  }
  return signatures;
}

}  // namespace troupe
