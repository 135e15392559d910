// Where a logical tensor lives: a mesh of ranks, and how the tensor is spread along each axis.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "base/shape.h"
#include "base/status.h"

namespace troupe {

inline constexpr int kMaxMeshAxes = 6;
// The names of mesh axes that the compiler acts on; see Placement in job/job.proto.
inline constexpr std::string_view kReplicaAxis = "replica";
inline constexpr std::string_view kContextAxis = "context";

// Distinct ranks in a row-major mesh. A graph holds each placement once, so pointers compare.
class Placement {
 public:
  Placement(std::string name, std::vector<int> ranks, Shape mesh,
            std::vector<std::string> axis_names = {});

  const std::string& name() const { return name_; }
  const std::vector<int>& ranks() const { return ranks_; }
  const Shape& mesh() const { return mesh_; }
  int axes() const { return static_cast<int>(mesh_.size()); }
  // The job's name for the axis, or "axis 0".
  std::string AxisName(int axis) const;

  bool Contains(int rank) const {
    return rank < index_of_rank_.size() && index_of_rank_[rank] >= 0;
  }
  int IndexOf(int rank) const { return index_of_rank_[rank]; }
  Shape CoordinateOf(int rank) const;
  // The ranks whose coordinates differ from `rank`'s only along `axes`, in row-major order.
  std::vector<int> GroupOf(int rank, const std::vector<int>& axes) const;

 private:
  std::string name_;
  std::vector<int> ranks_;
  Shape mesh_;
  std::vector<std::string> axis_names_;
  std::vector<int> index_of_rank_;
};

// How a tensor is spread along one mesh axis.
struct Sbp {
  // No tensor has the last. In what a job asks of an op, it leaves a mesh axis to the compiler.
  enum class Kind : uint8_t { kBroadcast, kSplit, kPartial, kAny };

  Kind kind = Kind::kBroadcast;
  int axis = 0;
  // A split deals out whole blocks of this many rows. That lets an uneven split pass through a
  // reshape: 13 samples on two ranks stay 7 and 6 samples when flattened with their time axis.
  int64_t unit = 1;

  static Sbp Broadcast() { return {}; }
  static Sbp Split(int axis, int64_t unit = 1) { return {Kind::kSplit, axis, unit}; }
  static Sbp Partial() { return {Kind::kPartial}; }
  static Sbp Any() { return {Kind::kAny}; }

  bool is_broadcast() const { return kind == Kind::kBroadcast; }
  bool is_split() const { return kind == Kind::kSplit; }
  bool is_partial() const { return kind == Kind::kPartial; }
  bool is_any() const { return kind == Kind::kAny; }
  bool Splits(int tensor_axis) const { return is_split() && axis == tensor_axis; }
  auto operator<=>(const Sbp&) const = default;
};

// An entry for each mesh axis. A mesh of one axis needs no memory on the heap.
using Sbps = absl::InlinedVector<Sbp, 1>;

struct Layout {
  const Placement* placement = nullptr;
  // Where several entries split one tensor axis, the later cut the earlier's parts.
  Sbps sbp;

  static Layout Uniform(const Placement* placement, Sbp entry) {
    return {placement, Sbps(placement->axes(), entry)};
  }
  bool operator==(const Layout&) const = default;
};

// One spelling for layouts that put the same values on every rank: a mesh axis of one rank is B,
// and a split whose blocks divide evenly has unit 1.
Layout Canonical(Layout layout, const Shape& shape);

// The layout with B for each P: that of the tensor's gradient, and of its saved value.
Layout WithoutPartial(Layout layout);

// The part of a tensor that `rank`, a member of the placement, holds.
Region ShardOf(const Shape& shape, const Layout& layout, int rank);

// Whether `rank` is the first of the ranks that hold copies of its shard.
bool IsFirstReplica(const Layout& layout, int rank);

// Reads "S(0), B, *", in either case, and with "split", "broadcast" and "partial" in full.
absl::StatusOr<Sbps> ParseSbp(std::string_view text);

std::string ToString(const Sbp& sbp);
std::string ToString(const Sbps& sbp);

}  // namespace troupe
