// The one reshard planner: how a tensor gets from any layout to any other.
#pragma once

#include <cstdint>
#include <vector>

#include "base/shape.h"
#include "job/layout/layout.h"

namespace troupe {

struct ReshardStep {
  enum class Kind : uint8_t {
    kLocal,  // Each rank keeps a part of what it has, or pads it with zeros.
    kAllReduce,
    kReduceScatter,
    kAllGather,
    kAllToAll,
    kSend,  // Ranks send one another the intersections of their shards.
  };

  Kind kind = Kind::kLocal;
  Layout from;
  Layout to;
  std::vector<int> mesh_axes;  // What a collective's group spans. Only one in an all-to-all.
};

// No steps when the layouts, which must be canonical, are equal.
std::vector<ReshardStep> PlanReshard(const Shape& shape, const Layout& from, const Layout& to);

// What all ranks together send to go from `from` to `to` along one mesh axis of `parts` ranks, in
// multiples of the tensor's size.
double Traffic(const Sbp& from, const Sbp& to, int64_t parts);

// A box of the logical tensor, and the rank that it goes to or comes from.
struct Piece {
  int peer = 0;
  Region region;
};

// One rank's part in a kLocal, kAllToAll or kSend step. No piece is empty. What neither `kept` nor
// `received` covers of the rank's new shard is zero.
struct Movement {
  std::vector<Region> kept;  // At most one.
  std::vector<Piece> sent;
  std::vector<Piece> received;
};

Movement MovementOf(const Shape& shape, const ReshardStep& step, int rank);

// The mesh axes, of either side of an all-to-all or a send, along which a rank has peers.
std::vector<int> AxesOfExchange(const ReshardStep& step, const Placement& placement);

}  // namespace troupe
