// The kinds around a model that make a step of it: its sources, its communication and its results.
// Passes emit them, and a job cannot name them. Lowering handles those that are not said to have a
// kernel.
#pragma once

#include "job/kinds/op.h"

namespace troupe::ops {

struct Source {
  TensorType type;
  int index = 0;  // Of an input or a variable, in the job's list of them.
};
// -> y.
inline constexpr Kind<Source> kInput("input");
inline constexpr Kind<Source> kVariable("variable");
inline constexpr Kind<Source> kOptimizerState("optimizer_state");

// Its blocks are graphs, so its node holds them; see job/graph/loop.h.
inline constexpr Kind<Plain> kWhileLoop("while_loop");

struct Parameter {
  TensorType type;
  int index = 0;         // Among the inputs of the loop's node.
  bool stacked = false;  // That input is a stack, and this is the iteration's row of it.
};
// -> y: a source of a loop's block.
inline constexpr Kind<Parameter> kParameter("parameter");

// x -> y: copies a value that is the same in every micro-batch to the step.
inline constexpr Kind<Plain> kKeep("keep");
// x -> total, by a kernel: `total = x` at micro-batch 0, and `total += x` after. It also takes I32
// and I64.
inline constexpr Kind<Plain> kAccumulate("accumulate");

// x -> y: the same tensor in another layout.
inline constexpr Kind<Plain> kReshard("reshard");
// x, destination -> y: the same, in the destination's memory.
inline constexpr Kind<Plain> kReshardInto("reshard_into");
// x... -> y...: reshards all its inputs with one all-reduce.
inline constexpr Kind<Plain> kBucket("bucket");

// -> scalar, by a kernel: 1 if the launch's Fault is set, and otherwise 0.
inline constexpr Kind<Plain> kReadFault("read_fault");
// -> scalar: 1 if this rank has been asked to stop. The host copies it in.
inline constexpr Kind<Plain> kReadStop("read_stop");

// x -> y: copies x to memory that outlives the step.
inline constexpr Kind<Plain> kOutput("output");
// x ->: copies the step's summary to the host.
inline constexpr Kind<Plain> kReport("report");

}  // namespace troupe::ops
