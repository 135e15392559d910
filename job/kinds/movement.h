// Kinds that move elements without changing them. They take any dtype, need no workspace, and may
// run on any stream.
#pragma once

#include <cstdint>
#include <vector>

#include "job/kinds/op.h"

namespace troupe::ops {

// x -> y, in x's memory. No gradient flows through the second.
inline constexpr Kind<Plain> kIdentity("identity");
inline constexpr Kind<Plain> kStopGradient("stop_gradient");

// y, dy, x..., dx... -> y; see job/ops.proto. Autograd turns it into an identity.
inline constexpr Kind<Plain> kCustomGradient("custom_gradient");

struct ToShape {
  Shape shape;
};
// x -> y, in x's memory.
inline constexpr Kind<ToShape> kReshape("reshape");
// x -> y: x broadcast to the shape.
inline constexpr Kind<ToShape> kExpand("expand");

struct Transpose {
  Shape perm;  // For each axis of y, the axis of x that it is.
};
// x -> y.
inline constexpr Kind<Transpose> kTranspose("transpose");

struct Slice {
  int64_t axis = 0;
  int64_t start = 0;
  int64_t size = 0;
};
// x -> y.
inline constexpr Kind<Slice> kSlice("slice");

struct Split {
  int64_t axis = 0;
  Shape sizes;
};
// x -> y...: consecutive slices that cover x. It expands into those, and so has no kernel.
inline constexpr Kind<Split> kSplit("split");

struct Pad {
  int64_t axis = 0;
  int64_t before = 0;
  int64_t after = 0;
};
// x -> y: x with zeros before and after it.
inline constexpr Kind<Pad> kPad("pad");

// x... -> y.
inline constexpr Kind<Axis> kConcat("concat");

struct Diagonal {
  // Axis i of x runs along axis `axes[i]` of y, so axes of x that share one give their diagonal.
  Shape axes;
};
// x -> y.
inline constexpr Kind<Diagonal> kDiagonal("diagonal");
// dy -> dx: dy on that diagonal, and zeros elsewhere.
inline constexpr Kind<Diagonal> kDiagonalBackward("diagonal_backward");

struct MicroBatches {
  int64_t axis = 0;
  int64_t count = 1;
  int64_t span = 1;  // Only kTakeMicroBatch has this: how many consecutive ones it takes.
};
// x -> y: the launch's micro-batch, which is the rows from `micro_batch * x.shape[axis] / count`.
inline constexpr Kind<MicroBatches> kTakeMicroBatch("take_micro_batch");
// x -> y: writes x to those rows of y, and leaves the others.
inline constexpr Kind<MicroBatches> kCollectMicroBatches("collect_micro_batches");

struct Box {
  int input = 0;
  int output = 0;
  Shape input_start;
  Shape output_start;
  Shape shape;
};
struct CopyBoxes {
  std::vector<Box> boxes;
  bool zero = false;  // Clear the outputs first.
};
// x... -> y...: packs and unpacks the pieces of a reshard. It is in plans, and never in a graph.
inline constexpr Kind<CopyBoxes> kCopyBoxes("copy_boxes");

}  // namespace troupe::ops
