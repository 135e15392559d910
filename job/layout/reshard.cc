#include "job/layout/reshard.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

namespace troupe {
namespace {

using Kind = ReshardStep::Kind;

Kind KindOf(const Sbp& from, const Sbp& to) {
  if (from.is_broadcast() || to.is_partial()) return Kind::kLocal;
  if (from.is_partial()) return to.is_split() ? Kind::kReduceScatter : Kind::kAllReduce;
  return to.is_split() ? Kind::kAllToAll : Kind::kAllGather;
}

// Whether one mesh axis can change by itself, within its own groups. It cannot when a later axis
// cuts the parts that this one makes, or an earlier one deals them in other units.
bool ChangesAlone(const Layout& layout, int mesh_axis, const Sbp& to) {
  for (const Sbp& entry : {layout.sbp[mesh_axis], to}) {
    if (!entry.is_split()) continue;
    for (int other = 0; other < layout.sbp.size(); ++other) {
      if (other == mesh_axis || !layout.sbp[other].Splits(entry.axis)) continue;
      if (other > mesh_axis || layout.sbp[other].unit != entry.unit) return false;
    }
  }
  return true;
}

// Appends the step that changes one mesh axis of `layout`.
void ChangeAxis(Layout& layout, int mesh_axis, const Sbp& to, std::vector<ReshardStep>& steps) {
  ReshardStep step{KindOf(layout.sbp[mesh_axis], to), layout, layout, {mesh_axis}};
  layout.sbp[mesh_axis] = to;
  step.to = layout;
  const bool spans_axes = step.kind != Kind::kLocal && step.kind != Kind::kAllToAll;
  if (spans_axes && !steps.empty() && steps.back().kind == step.kind) {
    steps.back().to = layout;
    steps.back().mesh_axes.push_back(mesh_axis);
    std::ranges::sort(steps.back().mesh_axes);
  } else {
    steps.push_back(std::move(step));
  }
}

// The share of the tensor that one group along `mesh_axis` holds, times the number of such groups.
double Copies(const Layout& layout, int mesh_axis) {
  double copies = 1;
  for (int other = 0; other < layout.sbp.size(); ++other) {
    if (other != mesh_axis && !layout.sbp[other].is_split()) {
      copies *= static_cast<double>(layout.placement->mesh()[other]);
    }
  }
  return copies;
}

// A collective for each mesh axis that differs, in the order that sends least, if any order works.
std::optional<std::vector<ReshardStep>> PlanByAxis(const Layout& from, const Layout& to) {
  std::vector<int> order;
  for (int axis = 0; axis < from.sbp.size(); ++axis) {
    if (from.sbp[axis] != to.sbp[axis]) order.push_back(axis);
  }
  std::optional<std::vector<ReshardStep>> best;
  double least = std::numeric_limits<double>::infinity();
  do {
    Layout layout = from;
    std::vector<ReshardStep> steps;
    double traffic = 0;
    for (const int axis : order) {
      if (!ChangesAlone(layout, axis, to.sbp[axis])) break;
      traffic += Copies(layout, axis) *
                 Traffic(layout.sbp[axis], to.sbp[axis], from.placement->mesh()[axis]);
      ChangeAxis(layout, axis, to.sbp[axis], steps);
    }
    if (layout == to && traffic < least) {
      least = traffic;
      best = std::move(steps);
    }
  } while (std::ranges::next_permutation(order).found);
  return best;
}

// Terms of a sum can travel unsummed between meshes of one shape, each to its counterpart.
bool StaysPartial(const Layout& from, const Layout& to, int mesh_axis) {
  return from.placement->mesh() == to.placement->mesh() && from.sbp[mesh_axis].is_partial() &&
         to.sbp[mesh_axis].is_partial();
}

// Whether every rank of `from` can keep what it has, as its term of the sum that `to` is.
bool BecomesTermInPlace(const Layout& from, const Layout& to) {
  return to == Canonical(Layout::Uniform(to.placement, Sbp::Partial()), {}) &&
         std::ranges::all_of(from.placement->ranks(),
                             [&](int rank) { return to.placement->Contains(rank); });
}

// Sums what must be summed, then sends intersections. A reduce-scatter is preferred, because the
// sends can gather its pieces for free.
std::vector<ReshardStep> PlanBySending(const Shape& shape, Layout from, const Layout& to) {
  std::vector<ReshardStep> steps;
  for (int axis = 0; axis < from.sbp.size(); ++axis) {
    if (!from.sbp[axis].is_partial() || StaysPartial(from, to, axis)) continue;
    const bool scatter = !shape.empty() && shape[0] >= from.placement->mesh()[axis] &&
                         ChangesAlone(from, axis, Sbp::Split(0));
    ChangeAxis(from, axis, scatter ? Sbp::Split(0) : Sbp::Broadcast(), steps);
  }
  steps.push_back({Kind::kSend, from, to});
  return steps;
}

// Whether `sender` is the one of its replicas that supplies `receiver`.
bool Supplies(const ReshardStep& step, int sender, int receiver) {
  const Placement& source = *step.from.placement;
  const Placement& target = *step.to.placement;
  const Shape from = source.CoordinateOf(sender);
  const Shape to = target.CoordinateOf(receiver);
  for (int axis = 0; axis < target.axes(); ++axis) {
    if (!step.to.sbp[axis].is_partial()) continue;
    if (to[axis] != (StaysPartial(step.from, step.to, axis) ? from[axis] : 0)) return false;
  }
  // A rank prefers its own copy. Other receivers spread over the replicas.
  const Shape preferred = source.CoordinateOf(
      source.Contains(receiver) ? receiver
                                : source.ranks()[target.IndexOf(receiver) % source.ranks().size()]);
  for (int axis = 0; axis < source.axes(); ++axis) {
    if (step.from.sbp[axis].is_broadcast() && from[axis] != preferred[axis]) return false;
  }
  return true;
}

// Of the copies that become terms of a sum, only the first keeps its value.
bool KeepsValue(const ReshardStep& step, int rank) {
  if (!step.from.placement->Contains(rank)) return false;
  if (step.from.placement != step.to.placement) return IsFirstReplica(step.from, rank);
  const int axis = step.mesh_axes[0];
  return !step.from.sbp[axis].is_broadcast() || !step.to.sbp[axis].is_partial() ||
         step.from.placement->CoordinateOf(rank)[axis] == 0;
}

}  // namespace

std::vector<ReshardStep> PlanReshard(const Shape& shape, const Layout& from, const Layout& to) {
  if (from.placement == to.placement) {
    if (auto steps = PlanByAxis(from, to)) return *std::move(steps);
  } else if (BecomesTermInPlace(from, to)) {
    return {{Kind::kLocal, from, to}};
  }
  return PlanBySending(shape, from, to);
}

double Traffic(const Sbp& from, const Sbp& to, int64_t parts) {
  if (from == to) return 0;
  const auto others = static_cast<double>(parts - 1);
  switch (KindOf(from, to)) {
    case Kind::kLocal:
      return 0;
    case Kind::kAllReduce:
      return 2 * others;
    case Kind::kAllToAll:
      return others / static_cast<double>(parts);
    default:
      return others;
  }
}

std::vector<int> AxesOfExchange(const ReshardStep& step, const Placement& placement) {
  const Sbps& from = step.from.sbp;
  const Sbps& to = step.to.sbp;
  std::vector<int> axes;
  for (int axis = 0; axis < placement.axes(); ++axis) {
    bool matters = step.from.placement != step.to.placement || from[axis] != to[axis];
    // So does one that cuts an axis of the tensor which another deals out anew.
    for (int other = 0; !matters && from[axis].is_split() && other < from.size(); ++other) {
      matters = from[other] != to[other] &&
                (from[other].Splits(from[axis].axis) || to[other].Splits(from[axis].axis));
    }
    if (matters) axes.push_back(axis);
  }
  return axes;
}

Movement MovementOf(const Shape& shape, const ReshardStep& step, int rank) {
  const auto common = [&](int sender, int receiver) {
    return Intersect(ShardOf(shape, step.from, sender), ShardOf(shape, step.to, receiver));
  };
  Movement movement;
  const bool sends = step.from.placement->Contains(rank);
  const bool receives = step.to.placement->Contains(rank);
  if (step.kind == Kind::kLocal ? KeepsValue(step, rank)
                                : sends && receives && Supplies(step, rank, rank)) {
    if (Region kept = common(rank, rank); ElementCount(kept.shape) > 0) {
      movement.kept.push_back(std::move(kept));
    }
  }
  if (step.kind == Kind::kLocal) return movement;
  const auto add = [&](std::vector<Piece>& pieces, int peer, int sender, int receiver) {
    if (peer == rank || !Supplies(step, sender, receiver)) return;
    if (Region region = common(sender, receiver); ElementCount(region.shape) > 0) {
      pieces.push_back({peer, std::move(region)});
    }
  };
  const auto peers_in = [&](const Placement& placement) {
    return step.from.placement == step.to.placement
               ? placement.GroupOf(rank, AxesOfExchange(step, placement))
               : placement.ranks();
  };
  if (sends) {
    for (const int peer : peers_in(*step.to.placement)) add(movement.sent, peer, rank, peer);
  }
  if (receives) {
    for (const int peer : peers_in(*step.from.placement)) add(movement.received, peer, peer, rank);
  }
  return movement;
}

}  // namespace troupe
