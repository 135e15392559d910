// Functions of one float, their gradients, and dropout.

#include <algorithm>
#include <array>

#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/dropout_mask.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/activations.cc"
#include "hwy/foreach_target.h"
// Must follow the line above, which includes this file again for each instruction set.
#include "hwy/contrib/math/math-inl.h"
#include "runtime/cpu/dropout-inl.h"
#include "runtime/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

template <Floats (*kFunction)(Floats)>
Body Unary(const KernelSpec& spec) {
  return [count = ElementCount(spec.outputs[0].shape)](const Launch& launch) {
    const auto* x = launch.Input<float>(0);
    auto* y = launch.Output<float>(0);
    ParallelForEachVector(count, [=](auto lanes) { lanes.Store(kFunction(lanes.Load(x)), y); });
  };
}

// `saved` is the forward input or output, whichever the gradient needs.
template <Floats (*kGradient)(Floats dy, Floats saved)>
Body Backward(const KernelSpec& spec) {
  return [count = ElementCount(spec.outputs[0].shape)](const Launch& launch) {
    const auto* dy = launch.Input<float>(0);
    const auto* saved = launch.Input<float>(1);
    auto* dx = launch.Output<float>(0);
    ParallelForEachVector(
        count, [=](auto lanes) { lanes.Store(kGradient(lanes.Load(dy), lanes.Load(saved)), dx); });
  };
}

Floats Relu(Floats x) { return hn::IfThenZeroElse(hn::Lt(x, Splat(0.0F)), x); }
Floats ReluGradient(Floats dy, Floats y) { return hn::IfThenZeroElse(hn::Le(y, Splat(0.0F)), dy); }

Floats SquareRoot(Floats x) { return hn::Sqrt(x); }
Floats InverseSquareRoot(Floats x) { return hn::Div(Splat(1.0F), hn::Sqrt(x)); }

// Highway's Log and Tanh cover ordinary arguments only.
Floats Logarithm(Floats x) {
  Floats y = hn::IfThenElse(hn::Lt(x, Splat(kInfinity)), hn::Log(FloatTag(), x), x);
  y = hn::IfThenElse(hn::Eq(x, Splat(0.0F)), Splat(-kInfinity), y);
  return hn::IfThenElse(hn::Lt(x, Splat(0.0F)), hn::NaN(FloatTag()), y);
}

Floats HyperbolicTangent(Floats x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(FloatTag(), x));
}
Floats TanhGradient(Floats dy, Floats y) { return hn::Mul(dy, hn::NegMulAdd(y, y, Splat(1.0F))); }

Floats SigmoidGradient(Floats dy, Floats y) {
  return hn::Mul(dy, hn::Mul(y, hn::Sub(Splat(1.0F), y)));
}

Floats Silu(Floats x) { return hn::Mul(x, Sigmoid(x)); }
Floats SiluGradient(Floats dy, Floats x) {
  const Floats gate = Sigmoid(x);
  return hn::Mul(dy, hn::Add(gate, SigmoidGradient(x, gate)));
}

Floats ExactGelu(Floats x) { return hn::Mul(x, NormalDistribution(x, Gaussian(x))); }
Floats ExactGeluGradient(Floats dy, Floats x) {
  const Floats gaussian = Gaussian(x);
  const Floats density = hn::Mul(gaussian, Splat(0.398942280F));
  return hn::Mul(dy, hn::MulAdd(x, density, NormalDistribution(x, gaussian)));
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the tail. 2u is a cubic in x.
constexpr float kGeluLinear = 1.59576912F;  // 2 sqrt(2 / pi).
constexpr float kGeluCubic = 0.044715F * kGeluLinear;

Floats TanhGeluGate(Floats x) {
  return Sigmoid(hn::Mul(x, hn::MulAdd(hn::Mul(x, x), Splat(kGeluCubic), Splat(kGeluLinear))));
}
Floats TanhGelu(Floats x) { return hn::Mul(x, TanhGeluGate(x)); }
Floats TanhGeluGradient(Floats dy, Floats x) {
  const Floats gate = TanhGeluGate(x);
  const Floats slope = hn::MulAdd(hn::Mul(x, x), Splat(3 * kGeluCubic), Splat(kGeluLinear));
  return hn::Mul(dy, hn::MulAdd(slope, SigmoidGradient(x, gate), gate));
}

Body Gelu(const KernelSpec& spec) {
  return spec.attributes.Flag("tanh") ? Unary<TanhGelu>(spec) : Unary<ExactGelu>(spec);
}

Body GeluBackward(const KernelSpec& spec) {
  return spec.attributes.Flag("tanh") ? Backward<TanhGeluGradient>(spec)
                                      : Backward<ExactGeluGradient>(spec);
}

Body Dropout(const KernelSpec& spec) {
  const DropoutMask mask =
      PlanDropoutMask(spec.inputs[0], spec.attributes.Real("rate"), spec.attributes);
  // A shard that is one element wide has no neighbours in the logical tensor.
  const int64_t run = mask.loop.inner_stride(0) == 1 ? mask.loop.inner_size() : 1;
  return [=](const Launch& launch) {
    ParallelFor(mask.loop.count, 4, [&](int64_t begin, int64_t end) {
      std::array<float, kMaxDropoutFactors> factors;
      while (begin < end) {
        const int64_t count = std::min({run - begin % run, end - begin, kMaxDropoutFactors});
        DropoutFactors(mask, launch.step, mask.LogicalIndex(begin, launch.micro_batch), count,
                       factors.data());
        const float* x = launch.Input<float>(0) + begin;
        float* y = launch.Output<float>(0) + begin;
        ForEachVector(0, count, [&](auto lanes) {
          const Floats factor = lanes.Load(factors.data());
          const auto dropped = hn::Eq(factor, Splat(0.0F));
          lanes.Store(hn::IfThenZeroElse(dropped, hn::Mul(lanes.Load(x), factor)), y);
        });
        begin += count;
      }
    });
  };
}

void AddKernels(KernelTable& table) {
  AddKernel(table, "relu", Unary<Relu>);
  AddKernel(table, "silu", Unary<Silu>);
  AddKernel(table, "tanh", Unary<HyperbolicTangent>);
  AddKernel(table, "sigmoid", Unary<Sigmoid>);
  AddKernel(table, "exp", Unary<Exponential>);
  AddKernel(table, "log", Unary<Logarithm>);
  AddKernel(table, "sqrt", Unary<SquareRoot>);
  AddKernel(table, "rsqrt", Unary<InverseSquareRoot>);
  AddKernel(table, "gelu", Gelu);
  AddKernel(table, "relu_backward", Backward<ReluGradient>);
  AddKernel(table, "silu_backward", Backward<SiluGradient>);
  AddKernel(table, "tanh_backward", Backward<TanhGradient>);
  AddKernel(table, "sigmoid_backward", Backward<SigmoidGradient>);
  AddKernel(table, "gelu_backward", GeluBackward);
  AddKernel(table, "dropout", Dropout);
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddActivationKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
