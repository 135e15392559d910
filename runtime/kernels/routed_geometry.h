#pragma once

#include <cstdint>

#include "job/kinds/products.h"
#include "runtime/device/kernel.h"

namespace troupe {

// The sizes of one shard of a routed product, or of its weights' gradient.
struct RoutedGeometry {
  int64_t rows = 0;
  int64_t depth = 0;    // The width of the first input.
  int64_t columns = 0;  // The width of the other tensor that has rows.
  int64_t first_expert = 0;
  int64_t experts = 0;  // In the shard.
  int64_t all_experts = 0;
  bool transpose_b = false;
  DType id_dtype = DType::kI64;

  explicit RoutedGeometry(const KernelSpec& spec) {
    const bool forward = spec.op.Is(ops::kRoutedMatmul);
    const Operand& weights = forward ? spec.inputs[1] : spec.outputs[0];
    rows = ElementCount(spec.inputs[2].shape);
    depth = spec.inputs[0].shape.back();
    columns = (forward ? spec.outputs[0] : spec.inputs[1]).shape.back();
    first_expert = weights.start[0];
    experts = weights.shape[0];
    all_experts = spec.op.As<ops::RoutedMatmul>().experts;
    transpose_b = spec.op.As<ops::RoutedMatmul>().transpose_b;
    id_dtype = spec.inputs[2].dtype;
  }
};

}  // namespace troupe
