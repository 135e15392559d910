// A beam search along the ops. A state is the SBP of the tensors that are still to be read; paths
// that reach the same state merge, so in a chain of blocks the search is exact.

#include "job/search/tensor_split.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "job/kinds/movement.h"
#include "job/kinds/step.h"
#include "job/layout/reshard.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/search/model_cost.h"

namespace troupe {
namespace {

constexpr size_t kBeamWidth = 48;

struct Held {
  Sbp sbp;
  bool gradient_paid = false;  // Several readers' partial gradients share one reduction.
  auto operator<=>(const Held&) const = default;
};
// A variable that is absent is not decided yet; any other tensor that is absent is B.
using State = std::map<ValueId, Held>;

struct Path {
  // First, because the user asked for this many ranks to share the weights, even where they are so
  // small that it would be faster not to.
  double unsplit_seconds = 0;
  double seconds = 0;
  // Last: the time of the light ops between the products. Splitting those alone would buy a little
  // memory traffic with collectives, which hold up every rank.
  double light_seconds = 0;
  int last_decision = -1;

  bool operator<(const Path& other) const {
    // Sums of the same terms in another order differ by rounding.
    constexpr double kRounding = 1e-9;
    for (const auto key : {&Path::unsplit_seconds, &Path::seconds}) {
      if (std::abs(this->*key - other.*key) > kRounding * other.*key)
        return this->*key < other.*key;
    }
    return light_seconds < other.light_seconds;
  }
};

class Search {
 public:
  Search(const Graph& graph, int64_t parts, const AxisSplit& fixed,
         std::span<const WeightPart> weight_parts, const Hardware& hardware)
      : graph_(graph),
        parts_(parts),
        fixed_(fixed),
        hardware_(hardware),
        from_data_(DependsOn(graph, ops::kInput)),
        from_variables_(DependsOn(graph, ops::kVariable)),
        is_variable_(graph.values.size()),
        reads_left_(UseCounts(graph)) {
    for (const Variable& variable : graph.variables) is_variable_[variable.value] = true;
    for (const WeightPart& part : weight_parts) is_variable_[part.part] = true;
  }

  TensorSplit Run() {
    for (size_t index = 0; index < graph_.nodes.size(); ++index) {
      const Node& node = graph_.nodes[index];
      if (!DefinitionOf(node).sharding || is_variable_[node.outputs[0]]) continue;
      const bool ends_op =
          index + 1 == graph_.nodes.size() || graph_.nodes[index + 1].origin != node.origin;
      Extend(node, ends_op);
    }
    TensorSplit chosen;
    const auto best = std::ranges::min_element(beam_, std::less(),
                                               [](const auto& entry) { return entry.second; });
    for (int index = best->second.last_decision; index >= 0; index = decisions_[index].previous) {
      const auto& [value, sbp, previous] = decisions_[index];
      chosen.split[value] = sbp.is_partial() ? Sbp::Broadcast() : sbp;
      if (sbp.is_partial()) chosen.sums.push_back(value);
    }
    return chosen;
  }

 private:
  struct Decision {
    ValueId value = kNoValue;
    Sbp sbp;  // P stands for a partial sum that is made B.
    int previous = -1;
  };

  void Decide(Path& path, ValueId value, const Sbp& sbp) {
    decisions_.push_back({value, sbp, path.last_decision});
    path.last_decision = static_cast<int>(decisions_.size()) - 1;
  }

  double Bytes(ValueId value) const { return static_cast<double>(graph_.type(value).bytes()); }
  double Sending(ValueId value, const Sbp& from, const Sbp& to) const {
    return Bytes(value) * Traffic(from, to, parts_) / static_cast<double>(parts_) /
           hardware_.link_bytes;
  }

  // Nothing for a variable that is still free.
  std::optional<Sbp> SbpIn(const State& state, ValueId value) const {
    if (const auto held = state.find(value); held != state.end()) return held->second.sbp;
    if (const auto fixed = fixed_.find(value); fixed != fixed_.end()) return fixed->second;
    return is_variable_[value] ? std::nullopt : std::optional(Sbp::Broadcast());
  }

  void Extend(const Node& node, bool ends_op) {
    const ShardingRule rule = DefinitionOf(node).sharding(graph_, node);
    const OperandShapes operands = graph_.ShapesOf(node);
    const double seconds = 3 * NodeSeconds(graph_, node, hardware_);
    for (const ValueId input : node.inputs) --reads_left_[input];
    for (const auto& [state, path] : std::exchange(beam_, {})) {
      Sbps current;
      current.reserve(node.inputs.size());
      for (const ValueId input : node.inputs)
        current.push_back(SbpIn(state, input).value_or(Sbp()));
      for (const Signature& signature : LegalSignatures(rule, operands, current, parts_)) {
        if (!Follows(node, state, signature)) continue;
        const bool splits = signature.factor != Factor::kAbsent;
        State next = state;
        Path longer = path;
        (DefinitionOf(node).flops ? longer.seconds : longer.light_seconds) +=
            splits ? seconds / static_cast<double>(parts_) : seconds;
        const auto is_weight = [&](ValueId input) { return !from_data_[input]; };
        if (!splits && DefinitionOf(node).flops && std::ranges::any_of(node.inputs, is_weight)) {
          longer.unsplit_seconds += seconds;
        }
        for (size_t input = 0; input < node.inputs.size(); ++input) {
          Read(node.inputs[input], signature.operands[input], splits, next, longer);
        }
        const bool gathers = splits && rule.factors[signature.factor].reduces_twice;
        Write(node, gathers ? Sbp() : signature.operands[node.inputs.size()], ends_op,
              std::move(next), longer);
      }
    }
    while (beam_.size() > kBeamWidth) {
      beam_.erase(std::ranges::max_element(beam_, std::less(),
                                           [](const auto& entry) { return entry.second; }));
    }
  }

  // Whether the compiler would pick this signature, given these inputs. Only weights start a split.
  bool Follows(const Node& node, const State& state, const Signature& signature) const {
    if (std::ranges::all_of(signature.operands, &Sbp::is_broadcast)) return true;
    bool continues = false;
    bool starts = false;
    bool slices = false;
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      const Sbp& needed = signature.operands[index];
      const std::optional<Sbp> has = SbpIn(state, node.inputs[index]);
      const Shape& shape = graph_.shape(node.inputs[index]);
      const bool plain =
          needed.is_split() && (needed.unit == 1 || shape[needed.axis] / needed.unit % parts_ == 0);
      if (!has) {
        if (needed.is_broadcast()) continue;
        if (!plain || shape[needed.axis] < parts_) return false;
        starts = true;
      } else if (*has == needed || (plain && *has == Sbp::Split(needed.axis))) {
        continues |= !needed.is_broadcast();
      } else if (has->is_broadcast() && needed.is_split()) {
        slices = true;
      } else {
        return false;
      }
    }
    return continues || (starts && (!slices || DefinitionOf(node).flops));
  }

  void Read(ValueId value, Sbp needed, bool splits, State& state, Path& path) {
    needed.unit = 1;
    if (!SbpIn(state, value)) {
      // The update reads and writes a variable, its gradient and its two moments.
      constexpr double kUpdatePasses = 7;
      path.seconds += kUpdatePasses * Bytes(value) / hardware_.memory_bytes /
                      static_cast<double>(needed.is_split() ? parts_ : 1);
      state[value] = {needed};
      Decide(path, value, needed);
    }
    const Sbp has = *SbpIn(state, value);
    if (has.is_broadcast() && splits && from_variables_[value] && !state[value].gradient_paid) {
      state[value].gradient_paid = true;
      path.seconds += Sending(value, needed.is_split() ? needed : Sbp::Partial(), Sbp::Broadcast());
    } else if (!has.is_broadcast() && needed.is_broadcast()) {
      // Dearer than a reshard where the tensor is made, which the job can state and so is
      // preferred.
      path.seconds += 2 * Sending(value, has, needed);
    }
  }

  void Write(const Node& node, Sbp result, bool ends_op, State state, Path path) {
    const ValueId output = node.outputs[0];
    if (result.unit > 1 && graph_.shape(output)[result.axis] / result.unit % parts_ == 0)
      result.unit = 1;
    for (const ValueId input : node.inputs) {
      if (reads_left_[input] == 0) state.erase(input);
    }
    if (const auto fixed = fixed_.find(output); fixed != fixed_.end()) {
      path.seconds += Sending(output, result, fixed->second);
    } else if (!result.is_broadcast() && reads_left_[output] > 0) {
      if (ends_op) {
        Path gathered = path;
        gathered.seconds += Sending(output, result, Sbp::Broadcast());
        Decide(gathered, output, result.is_partial() ? result : Sbp::Broadcast());
        Keep(state, gathered);
      }
      state[output] = {result};
    }
    Keep(state, path);
  }

  void Keep(const State& state, const Path& path) {
    const auto [entry, added] = beam_.emplace(state, path);
    if (!added && path < entry->second) entry->second = path;
  }

  const Graph& graph_;
  const int64_t parts_;
  const AxisSplit& fixed_;
  const Hardware& hardware_;
  const std::vector<bool> from_data_;
  const std::vector<bool> from_variables_;
  std::vector<bool> is_variable_;
  std::vector<int> reads_left_;
  std::map<State, Path> beam_ = {{State(), Path()}};
  std::vector<Decision> decisions_;
};

// Turns the splits of weights' parts into what a job can say. A part that is split by its columns
// asks for the rewrite, by the SBP of its slice. Its matrix is then stored by rows.
void AnnotateWholes(const Graph& graph, int64_t ranks, std::span<const WeightPart> parts,
                    AxisSplit& split) {
  std::map<int, ValueId> first_outputs;  // By origin.
  for (const Node& node : graph.nodes) {
    if (node.Is(ops::kIdentity)) first_outputs.emplace(node.origin, node.outputs[0]);
  }
  for (const WeightPart& part : parts) {
    const auto decided = split.extract(part.part);
    const Shape& shape = graph.shape(part.variable);
    if (!decided || !decided.mapped().is_split() || shape.size() != 2) continue;
    if (shape[1 - part.axis] >= ranks) split.emplace(part.variable, Sbp::Split(1 - part.axis));
    if (decided.mapped().axis != part.axis) continue;
    const ValueId output = first_outputs.at(part.origin);
    split[output] = Sbp::Split(static_cast<int>(graph.shape(output).size()) - 1);
  }
}

}  // namespace

TensorSplit ChooseTensorSplit(const Graph& graph, int64_t ranks, const AxisSplit& fixed,
                              std::span<const WeightPart> parts, const Hardware& hardware) {
  TensorSplit chosen = Search(graph, ranks, fixed, parts, hardware).Run();
  AnnotateWholes(graph, ranks, parts, chosen.split);
  return chosen;
}

}  // namespace troupe
