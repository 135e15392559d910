// Elementwise ops that run as one kernel. A value starts as the kernel's first input, and each step
// replaces it by a function of itself and perhaps of another input.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "job/attributes.h"

namespace troupe {

inline constexpr int kMostChainSteps = 6;

struct ChainStep {
  enum class Function : uint8_t {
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
    // These take two arguments.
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
  static constexpr int kNone = -1;

  Function function = Function::kIdentity;
  int input = kNone;     // The second argument. With kNone, the value is that too.
  bool swapped = false;  // The input is the first argument, and the value the second.
  int output = kNone;    // Where the new value is also stored.
  float factor = 1;      // Of kScale.
};

// The kinds of op that are one step.
std::vector<std::string_view> ChainableKinds();

// The steps of a `chain`, or of one of those kinds. None for any other kind.
std::vector<ChainStep> StepsOf(std::string_view kind, const Attributes& attributes);

// Sets the attribute from which StepsOf reads a chain's steps.
Attributes WithSteps(Attributes attributes, std::span<const ChainStep> steps);

}  // namespace troupe
