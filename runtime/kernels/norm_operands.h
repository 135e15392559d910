#pragma once

#include "runtime/kernels/kernel_table.h"
#include "runtime/kernels/reals.h"

namespace troupe {

// The operands of one launch of layer norm or RMS norm, or of their gradients. What the kernel does
// not have is null: RMS norm has no mean.
struct NormOperands {
  Reals x;
  const float* weight = nullptr;
  float* mean = nullptr;
  float* inverse_deviation = nullptr;
  Reals addend;

  // Forward.
  Reals bias;
  Reals y;
  Reals sum;

  // Backward.
  Reals dy;
  Reals dx;
  float* dweight = nullptr;
  float* dbias = nullptr;
};

// Finds them among a launch's pointers.
class NormBinder {
 public:
  explicit NormBinder(const KernelSpec& spec)
      : reals_(spec),
        centred_(spec.kind.starts_with("layer_norm")),
        adds_(spec.attributes.Flag("addend")) {}

  NormOperands Forward(const Launch& launch) const;
  NormOperands Backward(const Launch& launch) const;

 private:
  RealOperands reals_;
  bool centred_;
  bool adds_;
};

// Adds both norms with `forward`, and their gradients with `backward`.
void AddNormKinds(KernelTable& table, const KernelTable::Factory& forward,
                  const KernelTable::Factory& backward);

}  // namespace troupe
