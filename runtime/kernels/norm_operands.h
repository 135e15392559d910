#pragma once

#include "job/kinds/layers.h"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/kernel_table.h"

namespace troupe {

// The operands of one launch of layer norm or RMS norm, or of their gradients. What the kernel does
// not have is null: RMS norm has no mean.
struct NormOperands {
  FloatPointer x;
  const float* weight = nullptr;
  float* mean = nullptr;
  float* inverse_deviation = nullptr;
  FloatPointer addend;

  // Forward.
  FloatPointer bias;
  FloatPointer y;
  FloatPointer sum;

  // Backward.
  FloatPointer dy;
  FloatPointer dx;
  float* dweight = nullptr;
  float* dbias = nullptr;
  FloatPointer bf16_copy;
  float* column_sums = nullptr;
};

// Finds them among a launch's pointers.
class NormBinder {
 public:
  explicit NormBinder(const KernelSpec& spec);

  NormOperands Forward(const Launch& launch) const;
  NormOperands Backward(const Launch& launch) const;

 private:
  FloatOperands float_operands_;
  bool centred_;
  // One of these is the op's.
  ops::Norm forward_;
  ops::NormBackward backward_;
};

// Adds both norms with `forward`, and their gradients with `backward`.
void AddNormKinds(KernelTable& table, const KernelTable::Factory& forward,
                  const KernelTable::Factory& backward);

}  // namespace troupe
