// A bucket of ZeRO's reduce-scatters or gathers is a matrix. It has a row for each member of the
// group, which holds that member's pieces of all the bucket's tensors side by side.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "job/lower/emitter.h"

namespace troupe {

class BucketPacker {
 public:
  explicit BucketPacker(Emitter& emitter) : emitter_(emitter) {}

  // Emits the current node, which is such a bucket, and returns its outputs.
  std::vector<Shard> Lower(std::span<const Shard> inputs);

 private:
  Emitter& emitter_;
  // One buffer serves all the plan's buckets, because they run on one stream.
  std::optional<int> buffer_;
};

}  // namespace troupe
