// Elementwise ops that run as one kernel. A value starts as the kernel's first input, and each step
// replaces it by a function of itself and perhaps of another input.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/op.h"

namespace troupe {

// The functions of floats that a step can apply. Device code switches on these.
enum class ScalarFunction : uint8_t {
  kIdentity,
  kNeg,
  kScale,
  kDropout,
  kRelu,
  kSilu,
  kTanh,
  kSigmoid,
  kGelu,
  kTanhGelu,
  kExp,
  kLog,
  kSqrt,
  kRsqrt,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kReluBackward,
  kSiluBackward,
  kTanhBackward,
  kSigmoidBackward,
  kGeluBackward,
  kTanhGeluBackward,
};

struct ScalarFunctionRow {
  ScalarFunction function;
  OpKind kind;  // The op that is this function alone.
  int arity = 1;
  bool is_backward = false;  // Of a gradient and a saved activation.
};

// In the order of the enumeration.
inline constexpr auto kScalarFunctions = std::to_array<ScalarFunctionRow>({
    {ScalarFunction::kIdentity, ops::kIdentity},
    {ScalarFunction::kNeg, ops::kNeg},
    {ScalarFunction::kScale, ops::kScale},
    {ScalarFunction::kDropout, ops::kDropout},
    {ScalarFunction::kRelu, ops::kRelu},
    {ScalarFunction::kSilu, ops::kSilu},
    {ScalarFunction::kTanh, ops::kTanh},
    {ScalarFunction::kSigmoid, ops::kSigmoid},
    {ScalarFunction::kGelu, ops::kGelu},
    {ScalarFunction::kTanhGelu, ops::kTanhGelu},
    {ScalarFunction::kExp, ops::kExp},
    {ScalarFunction::kLog, ops::kLog},
    {ScalarFunction::kSqrt, ops::kSqrt},
    {ScalarFunction::kRsqrt, ops::kRsqrt},
    {ScalarFunction::kAdd, ops::kAdd, 2},
    {ScalarFunction::kSub, ops::kSub, 2},
    {ScalarFunction::kMul, ops::kMul, 2},
    {ScalarFunction::kDiv, ops::kDiv, 2},
    {ScalarFunction::kReluBackward, ops::kReluBackward, 2, true},
    {ScalarFunction::kSiluBackward, ops::kSiluBackward, 2, true},
    {ScalarFunction::kTanhBackward, ops::kTanhBackward, 2, true},
    {ScalarFunction::kSigmoidBackward, ops::kSigmoidBackward, 2, true},
    {ScalarFunction::kGeluBackward, ops::kGeluBackward, 2, true},
    {ScalarFunction::kTanhGeluBackward, ops::kTanhGeluBackward, 2, true},
});

inline const ScalarFunctionRow& RowOf(ScalarFunction function) {
  return kScalarFunctions[static_cast<size_t>(function)];
}

inline constexpr int kMostChainSteps = 6;

struct ChainStep {
  static constexpr int kNone = -1;

  ScalarFunction function = ScalarFunction::kIdentity;
  int input = kNone;     // The second argument. With kNone, the value is that too.
  bool swapped = false;  // The input is the first argument, and the value the second.
  int output = kNone;    // Where the new value is also stored.
  float factor = 1;      // Of kScale.
};

namespace ops {

struct Chain {
  std::vector<ChainStep> steps;
  std::optional<Dropout> dropout;  // Of the one step that may be kDropout.
};
// x... -> y...: the inputs broadcast to the outputs' one shape, and an output may be the first
// input itself.
inline constexpr Kind<Chain> kChain("chain");

}  // namespace ops

// A chain's attributes, or those of the chain of one step that computes the same as the op. It has
// no steps for an op of any other kind, or for an identity, which is a view.
ops::Chain AsChain(const Op& op);

// The chain that only stores its input, in the dtype of its output.
inline Op ConvertingChain() { return ops::kChain({.steps = {{.output = 0}}}); }

}  // namespace troupe
