// Every device has one kernel for the scalar functions of floats and BOOLs. It runs a chain of
// steps (job/kinds/chain.h), and a lone op is a chain of one.
#pragma once

#include <cstdint>

#include "job/kinds/chain.h"
#include "runtime/kernels/dropout_mask.h"
#include "runtime/kernels/kernel_table.h"
#include "runtime/kernels/strided_loop.h"

namespace troupe {

// Plain data, so that a GPU kernel can take it by value.
// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
struct ChainPlan {
  // Where a functor's argument comes from. Only a second argument is ever kFactor or kDropout.
  enum class From : uint8_t { kNowhere, kPreviousStep, kSlot, kInput, kFactor, kDropout };
  struct Argument {
    From from = From::kNowhere;
    uint8_t index = 0;  // Of the slot or the input.
  };
  struct Step {
    int function = 0;  // Its position in the table of scalar functions.
    Argument arguments[kMostScalarArguments];
    bool rounds = false;  // To BF16.
    int slot = -1;        // Where the result waits for later steps, if it does.
    int output = -1;      // Where it is stored, if it is.
    int sum = -1;         // Which of the sums of columns it gives, if any.
    float factor = 1;
  };

  int64_t count = 0;  // Of each output's elements.
  int length = 0;
  int sums = 0;  // They are the last outputs.
  Step steps[kMostChainSteps];
  // How each input is read in the outputs' order. Each inner stride is 0 or 1.
  StridedLoop<1> walks[kMostChainInputs];
  bool input_is_bool[kMostChainInputs] = {};
  bool output_is_bool[kMostChainSteps] = {};
  DropoutMask dropout;

  TROUPE_HOST_DEVICE bool IsDense(int input) const {
    return walks[input].axes == 1 && walks[input].inner_stride(0) == 1;
  }
};
// NOLINTEND(modernize-avoid-c-arrays)

ChainPlan PlanChain(const KernelSpec& spec);

// Adds `chain` and each scalar function. Floats cannot hold every integer, so `integers` makes the
// kernels of the functions that also take those.
void AddChainKinds(KernelTable& table, const KernelTable::Factory& chain,
                   const KernelTable::Factory& integers);

// A `matmul` with a bias or an activation, from a plain product and a chain that works in place.
KernelOrError ProductThenChain(const KernelSpec& spec, const KernelTable::Factory& product,
                               const KernelTable::Factory& chain);

}  // namespace troupe
