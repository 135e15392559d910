#include "runtime/kernels/norm_operands.h"

#include "job/kinds/layers.h"

namespace troupe {

NormBinder::NormBinder(const KernelSpec& spec)
    : float_operands_(spec), centred_(spec.op.Is(ops::kLayerNorm, ops::kLayerNormBackward)) {
  if (const auto* forward = spec.op.If<ops::Norm>()) {
    forward_ = *forward;
  } else {
    backward_ = spec.op.As<ops::NormBackward>();
  }
}

NormOperands NormBinder::Forward(const Launch& launch) const {
  return {.x = float_operands_.Input(launch, 0),
          .weight = launch.Input<float>(1),
          .mean = centred_ ? launch.Output<float>(1) : nullptr,
          .inverse_deviation = launch.Output<float>(centred_ ? 2 : 1),
          .addend = float_operands_.Input(launch, forward_.addend),
          .bias = float_operands_.Input(launch, forward_.bias),
          .y = float_operands_.Output(launch, 0),
          .sum = float_operands_.Output(launch, forward_.sum)};
}

NormOperands NormBinder::Backward(const Launch& launch) const {
  return {.x = float_operands_.Input(launch, 1),
          .weight = launch.Input<float>(2),
          .mean = centred_ ? static_cast<float*>(launch.inputs[3]) : nullptr,
          .inverse_deviation = static_cast<float*>(launch.inputs[centred_ ? 4 : 3]),
          .addend = float_operands_.Input(launch, backward_.addend),
          .dy = float_operands_.Input(launch, 0),
          .dx = float_operands_.Output(launch, 0),
          .dweight = launch.Output<float>(1),
          .dbias = launch.Output<float>(backward_.dbias),
          .bf16_copy = float_operands_.Output(launch, backward_.bf16_copy),
          .column_sums = launch.Output<float>(backward_.column_sums)};
}

void AddNormKinds(KernelTable& table, const KernelTable::Factory& forward,
                  const KernelTable::Factory& backward) {
  table.Add(ops::kLayerNorm,
            {{kF32OrBF16, kFloats, kF32OrBF16}, {kF32OrBF16, kFloats, kFloats, kF32OrBF16}},
            forward);
  table.Add(ops::kRmsNorm, {{kF32OrBF16, kFloats, kF32OrBF16}, {kF32OrBF16, kFloats, kF32OrBF16}},
            forward);
  table.Add(ops::kLayerNormBackward,
            {{kF32OrBF16, kF32OrBF16, kFloats, kFloats, kFloats, kF32OrBF16},
             {kF32OrBF16, kFloats, kF32OrBF16}},
            backward);
  table.Add(
      ops::kRmsNormBackward,
      {{kF32OrBF16, kF32OrBF16, kFloats, kFloats, kF32OrBF16}, {kF32OrBF16, kFloats, kF32OrBF16}},
      backward);
}

}  // namespace troupe
