// Arithmetic on floats, element by element. A chain runs its steps one after another on a block
// that stays in the first-level cache, so memory is read and written once however long the chain
// is.

#include "job/kinds/chain.h"

#include <algorithm>
#include <array>

#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/chain_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/chain.cc"
#include "hwy/foreach_target.h"
// Must follow the line above, which includes this file again for each instruction set.
#include "runtime/cpu/activations-inl.h"
#include "runtime/cpu/dropout-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlock = kMaxDropoutFactors;
using Block = std::array<float, kBlock>;

// y may be a or b. A function of one argument ignores b.
using Loop = void (*)(const float* a, const float* b, int64_t count, float* y);

template <Floats (*kFunction)(Floats)>
void Unary(const float* a, const float* /*b*/, int64_t count, float* y) {
  ForEachVector(0, count, [=](auto lanes) { lanes.Store(kFunction(lanes.Load(a)), y); });
}

template <Floats (*kFunction)(Floats, Floats)>
void Binary(const float* a, const float* b, int64_t count, float* y) {
  ForEachVector(0, count,
                [=](auto lanes) { lanes.Store(kFunction(lanes.Load(a), lanes.Load(b)), y); });
}

Floats Negative(Floats x) { return hn::Neg(x); }
Floats Sum(Floats a, Floats b) { return hn::Add(a, b); }
Floats Difference(Floats a, Floats b) { return hn::Sub(a, b); }
Floats Product(Floats a, Floats b) { return hn::Mul(a, b); }
Floats Quotient(Floats a, Floats b) { return hn::Div(a, b); }
// A dropped infinity is 0 too.
Floats Dropped(Floats x, Floats factor) {
  return hn::IfThenZeroElse(hn::Eq(factor, Splat(0.0F)), hn::Mul(x, factor));
}

Loop LoopOf(ScalarFunction function) {
  switch (function) {
    case ScalarFunction::kIdentity:
      return nullptr;
    case ScalarFunction::kNeg:
      return Unary<Negative>;
    case ScalarFunction::kDropout:
      return Binary<Dropped>;
    case ScalarFunction::kRelu:
      return Unary<Relu>;
    case ScalarFunction::kSilu:
      return Unary<Silu>;
    case ScalarFunction::kTanh:
      return Unary<HyperbolicTangent>;
    case ScalarFunction::kSigmoid:
      return Unary<Sigmoid>;
    case ScalarFunction::kGelu:
      return Unary<ExactGelu>;
    case ScalarFunction::kTanhGelu:
      return Unary<TanhGelu>;
    case ScalarFunction::kExp:
      return Unary<Exponential>;
    case ScalarFunction::kLog:
      return Unary<Logarithm>;
    case ScalarFunction::kSqrt:
      return Unary<SquareRoot>;
    case ScalarFunction::kRsqrt:
      return Unary<InverseSquareRoot>;
    case ScalarFunction::kAdd:
      return Binary<Sum>;
    case ScalarFunction::kSub:
      return Binary<Difference>;
    case ScalarFunction::kScale:
    case ScalarFunction::kMul:
      return Binary<Product>;
    case ScalarFunction::kDiv:
      return Binary<Quotient>;
    case ScalarFunction::kReluBackward:
      return Binary<ReluGradient>;
    case ScalarFunction::kSiluBackward:
      return Binary<SiluGradient>;
    case ScalarFunction::kTanhBackward:
      return Binary<TanhGradient>;
    case ScalarFunction::kSigmoidBackward:
      return Binary<SigmoidGradient>;
    case ScalarFunction::kGeluBackward:
      return Binary<ExactGeluGradient>;
    case ScalarFunction::kTanhGeluBackward:
      return Binary<TanhGeluGradient>;
  }
  return nullptr;
}

void Fill(float value, int64_t count, float* to) {
  ForEachVector(0, count, [=](auto lanes) { lanes.Store(Splat(value), to); });
}

class Chain {
 public:
  explicit Chain(const KernelSpec& spec) : plan_(PlanChain(spec)), float_operands_(spec) {
    for (int step = 0; step < plan_.length; ++step)
      loops_[step] = LoopOf(plan_.steps[step].function);
  }

  void operator()(const Launch& launch) const {
    ParallelFor(plan_.count, plan_.length, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += kBlock) RunBlock(launch, begin, std::min(kBlock, end - begin));
    });
  }

 private:
  // A block of an input as floats: where it lies, if it can be, and otherwise in `spare`.
  const float* Read(const Launch& launch, int input, int64_t begin, int64_t count,
                    Block& spare) const {
    const FloatPointer from = float_operands_.Input(launch, input);
    if (plan_.IsDense(input) && !from.is_bf16) return from.floats() + begin;
    const StridedLoop<1>& walk = plan_.walks[input];
    ForEachStretch(walk, begin, begin + count, [&](auto offsets, int64_t first, int64_t length) {
      float* to = spare.data() + (first - begin);
      if (walk.inner_stride(0) == 0) {
        Fill(from[offsets.of[0]], length, to);
      } else {
        CopyFloats(from + offsets.of[0], length, {to});
      }
    });
    return spare.data();
  }

  void DrawDropout(const Launch& launch, int64_t begin, int64_t count, Block& factors) const {
    const DropoutMask& mask = plan_.dropout;
    // A shard that is one element wide has no neighbours in the logical tensor.
    const int64_t run = mask.loop.inner_stride(0) == 1 ? mask.loop.inner_size() : 1;
    for (int64_t done = 0; done < count;) {
      const int64_t length = std::min(run - (begin + done) % run, count - done);
      DropoutFactors(mask, launch.counters->step,
                     mask.LogicalIndex(begin + done, launch.counters->micro_batch), length,
                     factors.data() + done);
      done += length;
    }
  }

  void RunBlock(const Launch& launch, int64_t begin, int64_t count) const {
    HWY_ALIGN Block values;
    HWY_ALIGN Block others;
    const float* value = Read(launch, 0, begin, count, values);
    for (int index = 0; index < plan_.length; ++index) {
      const ChainStep& step = plan_.steps[index];
      const float* other = others.data();
      if (step.function == ScalarFunction::kScale) {
        Fill(step.factor, count, others.data());
      } else if (step.function == ScalarFunction::kDropout) {
        DrawDropout(launch, begin, count, others);
      } else {
        other = step.input < 0 ? value : Read(launch, step.input, begin, count, others);
      }
      const FloatPointer output =
          step.output < 0 ? FloatPointer() : float_operands_.Output(launch, step.output) + begin;
      if (loops_[index] != nullptr) {
        float* result = output && !output.is_bf16 ? output.floats() : values.data();
        loops_[index](step.swapped ? other : value, step.swapped ? value : other, count, result);
        value = result;
      }
      if (output && output.data != value) {
        ForEachVector(0, count, [=](auto lanes) { lanes.Store(lanes.Load(value), output); });
      }
    }
  }

  ChainPlan plan_;
  FloatOperands float_operands_;
  std::array<Loop, kMostChainSteps> loops_ = {};
};

Body PrepareChain(const KernelSpec& spec) { return Chain(spec); }

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(PrepareChain);
KernelOrError NewChain(const KernelSpec& spec) {
  return KernelFromBody(HWY_DYNAMIC_DISPATCH(PrepareChain)(spec));
}
}  // namespace troupe
#endif
