#include "job/lower/regions.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "job/kinds/movement.h"

namespace troupe {
namespace {

Region Within(const Region& part, const Region& whole) {
  Region relative = part;
  for (size_t axis = 0; axis < part.start.size(); ++axis) relative.start[axis] -= whole.start[axis];
  return relative;
}

}  // namespace

std::optional<int64_t> StartOfRun(const Shard& shard, const Region& part) {
  if (ElementCount(part.shape) == 0) return 0;
  const Region relative = Within(part, shard.region());
  const Shape strides = RowMajorStrides(shard.region().shape);
  int64_t first = 0;
  int64_t span = 1;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    first += relative.start[axis] * strides[axis];
    span += (relative.shape[axis] - 1) * strides[axis];
  }
  if (span != ElementCount(part.shape)) return std::nullopt;
  return first;
}

bool LieInOrder(const Shard& shard, std::span<const Region> regions) {
  int64_t next = 0;
  for (const Region& region : regions) {
    if (ElementCount(region.shape) > 0 && StartOfRun(shard, region) != next) return false;
    next += ElementCount(region.shape);
  }
  return true;
}

std::optional<Shape> GridOfEqualPieces(const Shard& shard, std::span<const Region> regions) {
  const Shape& shape = shard.region().shape;
  const auto axis = std::ranges::mismatch(shape, regions[0].shape).in1 - shape.begin();
  if (axis == std::ssize(shape) || shape[axis] % std::ssize(regions) != 0) return std::nullopt;
  Region expected = shard.region();
  expected.shape[axis] /= std::ssize(regions);
  for (const Region& region : regions) {
    if (region != expected) return std::nullopt;
    expected.start[axis] += expected.shape[axis];
  }
  return Shape{ElementCount(Shape(shape.begin(), shape.begin() + axis)), std::ssize(regions),
               ElementCount(Shape(expected.shape.begin() + axis, expected.shape.end()))};
}

void EmitCopyOfOverlaps(Emitter& emitter, std::span<const Shard> from, std::span<const Shard> to,
                        bool zero) {
  std::vector<ops::Box> boxes;
  for (int input = 0; input < from.size(); ++input) {
    for (int output = 0; output < to.size(); ++output) {
      const Region common = Intersect(from[input].region(), to[output].region());
      if (ElementCount(common.shape) == 0) continue;
      boxes.push_back({input, output, Within(common, from[input].region()).start,
                       Within(common, to[output].region()).start, common.shape});
    }
  }
  if (boxes.empty() && !zero) return;
  emitter.AddKernel(ops::kCopyBoxes({std::move(boxes), zero}), from, to);
}

}  // namespace troupe
