// Elementwise ops that run as one kernel. Each step applies a scalar function to some of the
// kernel's inputs and of the earlier steps' results. Steps compute in float32, with a BOOL as 0
// or 1.
#pragma once

#include <optional>
#include <vector>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/op.h"
#include "job/kinds/scalar_functions.h"

namespace troupe {

inline constexpr int kMostChainSteps = 12;
inline constexpr int kMostChainInputs = 8;
// A step passes its result straight to the next. One that a later step reads waits in a slot, and a
// GPU thread keeps all slots in its registers.
inline constexpr int kChainSlots = 3;
inline constexpr int kMostChainSums = 2;

struct ChainArgument {
  bool is_step = false;  // Otherwise it is an input.
  int index = 0;
};
constexpr ChainArgument FromInput(int index) { return {false, index}; }
constexpr ChainArgument FromStep(int index) { return {true, index}; }

struct ChainStep {
  OpKind function;  // Of the table of scalar functions.
  std::vector<ChainArgument> arguments;
  ops::OptionalOutput output;   // Where the result is also stored. Outputs are in the steps' order.
  std::optional<float> factor;  // Of kScale.
  bool rounds = false;          // The result is rounded to BF16 before later steps read it.
  // Only on a GPU: the result is also summed over all axes but the last, which stay with size 1.
  // These sums are F32 outputs that follow the others.
  bool sums = false;
};

namespace ops {

struct Chain {
  std::vector<ChainStep> steps;
  std::optional<Dropout> dropout;  // Of the one step that may be kDropout.
};
// x... -> y..., each of floats or BOOL. The inputs broadcast to the outputs' one shape. An output
// may be the first input itself, if only the first step reads that.
inline constexpr Kind<Chain> kChain("chain");

}  // namespace ops

// A chain's attributes, or those of the chain of one step that computes the same as the op. It has
// no steps for an op of any other kind, or for an identity, which is a view.
ops::Chain AsChain(const Op& op);

// The chain that only stores its input as floats, in the dtype of its output.
Op ConvertingChain();

// Each step's slot, or -1 if it needs none. Unset if there are too few slots.
std::optional<std::vector<int>> AssignSlots(const ops::Chain& chain);

}  // namespace troupe
