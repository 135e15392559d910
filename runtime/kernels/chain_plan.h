// Every device has one kernel for arithmetic on floats, element by element. It runs a chain of
// steps (job/kinds/chain.h), and a lone op is a chain of one.
#pragma once

#include <cstdint>

#include "job/kinds/chain.h"
#include "runtime/kernels/dropout_mask.h"
#include "runtime/kernels/kernel_table.h"
#include "runtime/kernels/strided_loop.h"

namespace troupe {

inline constexpr int kMostChainInputs = kMostChainSteps + 1;

// Plain data, so that a GPU kernel can take it by value.
// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
struct ChainPlan {
  int64_t count = 0;  // Of each output's elements.
  int length = 0;
  ChainStep steps[kMostChainSteps];
  // How each input is read in the outputs' order. Each inner stride is 0 or 1.
  StridedLoop<1> walks[kMostChainInputs];
  DropoutMask dropout;

  TROUPE_HOST_DEVICE bool IsDense(int input) const {
    return walks[input].axes == 1 && walks[input].inner_stride(0) == 1;
  }
};
// NOLINTEND(modernize-avoid-c-arrays)

ChainPlan PlanChain(const KernelSpec& spec);

// Adds `chain` and each kind that is a step. `integers` makes add, sub, mul and neg for those.
void AddChainKinds(KernelTable& table, const KernelTable::Factory& chain,
                   const KernelTable::Factory& integers);

// A `matmul` with a bias or an activation, from a plain product and a chain that works in place.
KernelOrError ProductThenChain(const KernelSpec& spec, const KernelTable::Factory& product,
                               const KernelTable::Factory& chain);

}  // namespace troupe
