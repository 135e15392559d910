#include "job/search/cuts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>
#include <utility>

#include "job/kinds/elementwise.h"
#include "job/kinds/products.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

// The places worth trying, from 0 to the end: the narrowest of each run of ops, with runs so long
// that the search stays quick for any job.
std::vector<int> CandidateCuts(std::span<const OpProfile> ops, int stages) {
  const int count = static_cast<int>(ops.size());
  const int run = std::max(1, count / std::max(1024, 2 * stages));
  const auto width = [](const OpProfile& op) {
    return std::pair(op.crossing_activations, op.crossing_bytes);
  };
  std::vector<int> cuts = {0};
  for (int first = 1; first < count; first += run) {
    const auto among = ops.subspan(first, std::min(run, count - first));
    cuts.push_back(first +
                   static_cast<int>(std::ranges::min_element(among, {}, width) - among.begin()));
  }
  cuts.push_back(count);
  return cuts;
}

// Drops each place that has one with fewer activations within half a stage of it. `before` holds
// the time before each op.
std::vector<int> Narrowest(std::span<const OpProfile> ops, const std::vector<int>& cuts,
                           const std::vector<double>& before, int stages) {
  const auto inner = std::span(cuts).subspan(1, cuts.size() - 2);
  std::vector<int> narrow = {0};
  for (const int cut : inner) {
    const auto is_narrower = [&](int other) {
      return ops[other].crossing_activations > 0 &&
             ops[other].crossing_activations < ops[cut].crossing_activations &&
             std::abs(before[other] - before[cut]) <= before.back() / stages / 2;
    };
    if (std::ranges::none_of(inner, is_narrower)) narrow.push_back(cut);
  }
  narrow.push_back(cuts.back());
  return std::ssize(narrow) > stages ? narrow : cuts;
}

}  // namespace

std::vector<int> CutIntoStages(std::span<const OpProfile> ops, int stages,
                               const Hardware& hardware) {
  // The backward pass computes twice as much as the forward pass, and sends as much.
  std::vector<double> before = {0};
  for (const OpProfile& op : ops) before.push_back(before.back() + 3 * op.seconds);
  const auto transfer = [&](int cut) {
    return cut == ops.size()
               ? 0
               : 2 * static_cast<double>(ops[cut].crossing_bytes) / hardware.link_bytes;
  };
  const std::vector<int> cuts = Narrowest(ops, CandidateCuts(ops, stages), before, stages);

  // The slowest stage, then the sum of squares, which keeps the other stages even too.
  using Cost = std::pair<double, double>;
  constexpr Cost kImpossible = {std::numeric_limits<double>::infinity(), 0};
  std::vector<Cost> best(cuts.size(), kImpossible);
  best[0] = {0, 0};
  std::vector<std::vector<int>> starts(stages, std::vector<int>(cuts.size()));
  for (int stage = 0; stage < stages; ++stage) {
    for (int end = static_cast<int>(cuts.size()) - 1; end >= 0; --end) {
      best[end] = kImpossible;
      for (int start = 0; start < end; ++start) {
        const double seconds =
            before[cuts[end]] - before[cuts[start]] + transfer(cuts[start]) + transfer(cuts[end]);
        const Cost cost = {std::max(best[start].first, seconds),
                           best[start].second + seconds * seconds};
        if (cost < best[end]) {
          best[end] = cost;
          starts[stage][end] = start;
        }
      }
    }
  }
  std::vector<int> stage_of(ops.size());
  for (int stage = stages - 1, end = static_cast<int>(cuts.size()) - 1; stage >= 0; --stage) {
    const int start = starts[stage][end];
    std::fill(stage_of.begin() + cuts[start], stage_of.begin() + cuts[end], stage);
    end = start;
  }
  return stage_of;
}

std::vector<bool> ChooseRecomputed(std::span<const OpProfile> ops) {
  // A place is narrow when all that crosses it is the last op's output, as between blocks.
  const auto ends_segment = [&](size_t op) {
    return op + 1 < ops.size() && ops[op].output_bytes > 0 &&
           ops[op + 1].crossing_bytes < 2 * ops[op].output_bytes;
  };
  double total = 0;
  double narrow_bytes = 0;
  double narrow_places = 0;
  for (size_t op = 0; op < ops.size(); ++op) {
    total += static_cast<double>(ops[op].output_bytes);
    if (!ends_segment(op)) continue;
    narrow_bytes += static_cast<double>(ops[op].output_bytes);
    ++narrow_places;
  }
  // k checkpoints of c bytes and a segment of total / k are least together at a segment of this.
  const double checkpoint = narrow_bytes / std::max(narrow_places, 1.0);
  const double segment = std::sqrt(total * checkpoint);
  std::vector<bool> recomputed(ops.size(), true);
  // Of the places near a segment's length, the narrowest: the inside of a block can pass for narrow
  // beside a small residual.
  double since = 0;
  size_t best = ops.size();
  for (size_t op = 0; op < ops.size(); ++op) {
    since += static_cast<double>(ops[op].output_bytes);
    if (since >= segment / 2 && ends_segment(op) &&
        (best == ops.size() || ops[op + 1].crossing_bytes <= ops[best + 1].crossing_bytes)) {
      best = op;
    }
    if (since < 1.5 * segment || best == ops.size()) continue;
    op = std::exchange(best, ops.size());
    recomputed[op] = false;
    since = 0;
  }
  return recomputed;
}

std::vector<bool> ChooseCheapRecomputed(const Graph& graph, int ops) {
  std::vector<bool> recomputed(ops, true);
  // By value: whether something other than a matmul or a recomputed op reads it.
  std::vector<bool> is_needed(graph.values.size());
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (node.origin >= ops) continue;
    // A sum would keep both its terms, and a residual stream would be added up from its start.
    if (DefinitionOf(node).flops || node.loop || node.Is(ops::kAdd) ||
        AnyMarked(node.outputs, is_needed) || ElementCount(graph.shape(node.outputs[0])) == 1) {
      recomputed[node.origin] = false;
    }
    if (recomputed[node.origin] || node.Is(ops::kMatmul)) continue;
    for (const ValueId input : node.inputs) is_needed[input] = true;
  }
  return recomputed;
}

}  // namespace troupe
