// The gradient norm and the optimisers.

#include "job/kinds/training.h"

#include "job/kinds/step.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/update_factors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/training.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

Body ReadFault(const KernelSpec& /*spec*/) {
  return [](const Launch& launch) { *launch.Output<float>(0) = launch.fault->kernel != 0 ? 1 : 0; };
}

Body SquaredNorm(const KernelSpec& spec) {
  Shape counts;
  for (const Operand& input : spec.inputs) counts.push_back(ElementCount(input.shape));
  return [counts](const Launch& launch) {
    for (size_t i = 0; i < counts.size(); ++i) {
      const auto* x = launch.Input<float>(i);
      const double sum = ParallelSum(counts[i], 1, [x](int64_t begin, int64_t end) {
        return SumOver(begin, end,
                       [x](auto lanes) { return hn::Mul(lanes.Load(x), lanes.Load(x)); });
      });
      launch.Output<float>(0)[i] = static_cast<float>(sum);
    }
  };
}

Body ComputeFactors(const KernelSpec& spec) {
  return [clip_norm = spec.op.As<ops::Clipping>().clip_norm](const Launch& launch) {
    *launch.Output<ops::UpdateFactors>(0) =
        FactorsOf(clip_norm, *launch.Input<float>(0), *launch.Input<float>(1));
  };
}

Body SgdUpdate(const KernelSpec& spec) {
  const int64_t count = ElementCount(spec.outputs[0].shape);
  const auto update = spec.op.As<ops::Sgd>();
  const FloatOperands float_operands(spec);
  return [=](const Launch& launch) {
    const auto factors = *launch.Input<ops::UpdateFactors>(0);
    if (factors.skip != 0) return;
    const auto settings = launch.Input<ops::UpdateSettings>(1)[update.row];
    const auto* gradient = launch.Input<float>(2);
    auto* variable = launch.Output<float>(0);
    auto* velocity = launch.Output<float>(update.velocity);
    const FloatPointer copy = float_operands.Output(launch, update.bf16_copy);
    ParallelForEachVector(count, [=](auto lanes) {
      const Floats value = lanes.Load(variable);
      Floats change = hn::Mul(lanes.Load(gradient), Splat(factors.gradient_scale));
      change = hn::MulAdd(value, Splat(settings.weight_decay), change);
      if (velocity != nullptr) {
        const Floats momentum = Splat(settings.beta1);
        const Floats next_velocity = hn::MulAdd(lanes.Load(velocity), momentum, change);
        lanes.Store(next_velocity, velocity);
        change = update.nesterov ? hn::MulAdd(next_velocity, momentum, change) : next_velocity;
      }
      const Floats next = hn::NegMulAdd(change, Splat(settings.rate), value);
      lanes.Store(next, variable);
      if (copy) lanes.Store(next, copy);
    });
  };
}

struct MovingAverage {
  float old_weight;
  float new_weight;

  // Returns the new average.
  HWY_INLINE Floats Update(auto lanes, Floats value, float* average) const {
    const Floats next =
        hn::MulAdd(value, Splat(new_weight), hn::Mul(lanes.Load(average), Splat(old_weight)));
    lanes.Store(next, average);
    return next;
  }
};

Body AdamWUpdate(const KernelSpec& spec) {
  const int64_t count = ElementCount(spec.outputs[0].shape);
  const auto update = spec.op.As<ops::AdamW>();
  const FloatOperands float_operands(spec);
  return [=](const Launch& launch) {
    const auto factors = *launch.Input<ops::UpdateFactors>(0);
    if (factors.skip != 0) return;
    const auto settings = launch.Input<ops::UpdateSettings>(1)[update.row];
    const MovingAverage first_average{settings.beta1, settings.one_minus_beta1};
    const MovingAverage second_average{settings.beta2, settings.one_minus_beta2};
    const float shrink = update.coupled_decay ? 1 : settings.shrink;
    const auto* gradients = launch.Input<float>(2);
    auto* variable = launch.Output<float>(0);
    auto* first_moment = launch.Output<float>(1);
    auto* second_moment = launch.Output<float>(2);
    const FloatPointer copy = float_operands.Output(launch, update.bf16_copy);
    ParallelForEachVector(count, [=](auto lanes) {
      const Floats value = lanes.Load(variable);
      Floats gradient = hn::Mul(lanes.Load(gradients), Splat(factors.gradient_scale));
      if (update.coupled_decay) {
        gradient = hn::MulAdd(value, Splat(settings.weight_decay), gradient);
      }
      const Floats shrunk = hn::Mul(value, Splat(shrink));
      const Floats first = first_average.Update(lanes, gradient, first_moment);
      const Floats second =
          second_average.Update(lanes, hn::Mul(gradient, gradient), second_moment);
      const Floats deviation =
          hn::MulAdd(hn::Sqrt(second), Splat(settings.deviation_scale), Splat(settings.eps));
      const Floats next =
          hn::NegMulAdd(hn::Div(first, deviation), Splat(settings.step_size), shrunk);
      lanes.Store(next, variable);
      if (copy) lanes.Store(next, copy);
    });
  };
}

void AddKernels(KernelTable& table) {
  AddKernel(table, ops::kReadFault, ReadFault);
  AddKernel(table, ops::kSquaredNorm, SquaredNorm);
  AddKernel(table, ops::kUpdateFactors, ComputeFactors);
  AddKernel(table, ops::kSgdUpdate, SgdUpdate, {{kFloats}, {kFloats, kF32OrBF16}});
  AddKernel(table, ops::kAdamWUpdate, AdamWUpdate,
            {{kFloats}, {kFloats, kFloats, kFloats, kF32OrBF16}});
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddTrainingKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
