#include "runtime/kernels/norm_operands.h"

namespace troupe {

NormOperands NormBinder::Forward(const Launch& launch) const {
  const bool has_bias = launch.inputs.size() > (adds_ ? 3 : 2);
  return {.x = reals_.Input(launch, 0),
          .weight = launch.Input<float>(1),
          .mean = centred_ ? launch.Output<float>(1) : nullptr,
          .inverse_deviation = launch.Output<float>(centred_ ? 2 : 1),
          .addend = adds_ ? reals_.Input(launch, launch.inputs.size() - 1) : Reals(),
          .bias = has_bias ? reals_.Input(launch, 2) : Reals(),
          .y = reals_.Output(launch, 0),
          .sum = adds_ ? reals_.Output(launch, launch.outputs.size() - 1) : Reals()};
}

NormOperands NormBinder::Backward(const Launch& launch) const {
  return {.x = reals_.Input(launch, 1),
          .weight = launch.Input<float>(2),
          .mean = centred_ ? static_cast<float*>(launch.inputs[3]) : nullptr,
          .inverse_deviation = static_cast<float*>(launch.inputs[centred_ ? 4 : 3]),
          .addend = adds_ ? reals_.Input(launch, launch.inputs.size() - 1) : Reals(),
          .dy = reals_.Input(launch, 0),
          .dx = reals_.Output(launch, 0),
          .dweight = launch.Output<float>(1),
          .dbias = launch.outputs.size() > 2 ? launch.Output<float>(2) : nullptr};
}

void AddNormKinds(KernelTable& table, const KernelTable::Factory& forward,
                  const KernelTable::Factory& backward) {
  table.Add("layer_norm", {{kReals, kFloats, kReals}, {kReals, kFloats, kFloats, kReals}}, forward);
  table.Add("rms_norm", {{kReals, kFloats, kReals}, {kReals, kFloats, kReals}}, forward);
  table.Add("layer_norm_backward",
            {{kReals, kReals, kFloats, kFloats, kFloats, kReals}, {kReals, kFloats}}, backward);
  table.Add("rms_norm_backward", {{kReals, kReals, kFloats, kFloats, kReals}, {kReals, kFloats}},
            backward);
}

}  // namespace troupe
