// Scalar functions of floats and BOOLs. A chain runs its steps one after another on a block
// that stays in the first-level cache, so memory is read and written once however long the chain
// is.

#include "job/kinds/chain.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/chain_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/chain.cc"
#include "hwy/foreach_target.h"
// Must follow the line above, which includes this file again for each instruction set.
#include "runtime/cpu/dropout-inl.h"
#include "runtime/cpu/scalar_functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlock = kMaxDropoutFactors;
using Block = std::array<float, kBlock>;

using Arguments = std::array<const float*, kMostScalarArguments>;

// Applies a function to a block. y may be one of the arguments.
struct Loop {
  void (*run)(const Arguments& x, int64_t count, float* y);
  int64_t cost;  // Of an element, next to that in a vector loop.
};

template <auto kFunctor, size_t... kIndices>
void RunVectors(const Arguments& arguments, int64_t count, float* y) {
  const std::array x = {arguments[kIndices]...};
  ForEachVector(0, count,
                [=](auto lanes) { lanes.Store(kFunctor(lanes.Load(x[kIndices])...), y); });
}

template <auto kFunctor, size_t... kIndices>
void RunElements(const Arguments& arguments, int64_t count, float* y) {
  const std::array x = {arguments[kIndices]...};
  for (int64_t i = 0; i < count; ++i) y[i] = kFunctor(x[kIndices][i]...);
}

template <auto kFunctor, typename Result, typename... Parameters>
constexpr Loop LoopOf(Result (* /*functor*/)(Parameters...)) {
  constexpr int64_t kCallCost = 16;
  return []<size_t... kIndices>(std::index_sequence<kIndices...>) -> Loop {
    if constexpr (std::is_same_v<Result, float>) {
      return {RunElements<kFunctor, kIndices...>, kCallCost};
    } else {
      return {RunVectors<kFunctor, kIndices...>, 1};
    }
  }(std::index_sequence_for<Parameters...>());
}

constexpr std::array kLoops = {
#define TROUPE_SCALAR_FUNCTION(Functor, ...) LoopOf<scalar::Functor>(scalar::Functor),
#include "job/kinds/scalar_table.inc"
};

using ByteTag = hn::Rebind<uint8_t, FloatTag>;
using IntegerTag = hn::RebindToSigned<FloatTag>;

void LoadBools(const uint8_t* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float>) {
    const auto integers = hn::PromoteTo(IntegerTag(), hn::LoadU(ByteTag(), from + i));
    hn::StoreU(hn::ConvertTo(FloatTag(), integers), FloatTag(), to + i);
  }
  for (; i < count; ++i) to[i] = from[i];
}

void StoreBools(const float* from, int64_t count, uint8_t* to) {
  int64_t i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float>) {
    const auto integers = hn::ConvertInRangeTo(IntegerTag(), hn::LoadU(FloatTag(), from + i));
    hn::StoreU(hn::DemoteTo(ByteTag(), integers), ByteTag(), to + i);
  }
  for (; i < count; ++i) to[i] = from[i] != 0 ? 1 : 0;
}

Floats RoundToBF16(Floats x) { return WidenLanes(NarrowLanes(x)); }

void Fill(float value, int64_t count, float* to) {
  ForEachVector(0, count, [=](auto lanes) { lanes.Store(Splat(value), to); });
}

class Chain {
 public:
  explicit Chain(const KernelSpec& spec) : plan_(PlanChain(spec)), float_operands_(spec) {
    for (int step = 0; step < plan_.length; ++step) {
      cost_ += kLoops[plan_.steps[step].function].cost;
    }
  }

  void operator()(const Launch& launch) const {
    ParallelFor(plan_.count, cost_, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += kBlock) RunBlock(launch, begin, std::min(kBlock, end - begin));
    });
  }

 private:
  // A block of an input as floats: where it lies, if it can be, and otherwise in `spare`.
  const float* Read(const Launch& launch, int input, int64_t begin, int64_t count,
                    Block& spare) const {
    const FloatPointer from = float_operands_.Input(launch, input);
    const auto* bools = plan_.input_is_bool[input] ? launch.Input<uint8_t>(input) : nullptr;
    if (plan_.IsDense(input) && !from.is_bf16 && bools == nullptr) return from.floats() + begin;
    const StridedLoop<1>& walk = plan_.walks[input];
    ForEachRun(walk, begin, begin + count, [&](auto offsets, int64_t first, int64_t length) {
      const int64_t offset = offsets.of[0];
      float* to = spare.data() + (first - begin);
      if (walk.inner_stride(0) == 0) {
        Fill(bools != nullptr ? static_cast<float>(bools[offset]) : from[offset], length, to);
      } else if (bools != nullptr) {
        LoadBools(bools + offset, length, to);
      } else {
        CopyFloats(from + offset, length, {to});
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
    using enum ChainPlan::From;
    HWY_ALIGN std::array<Block, kMostScalarArguments> spares;
    HWY_ALIGN std::array<Block, kChainSlots> slots;
    HWY_ALIGN Block latest;
    // A result that is stored as F32 is computed in its output, and read back from there.
    std::array<const float*, kChainSlots> waiting = {};
    const float* result = nullptr;
    for (int index = 0; index < plan_.length; ++index) {
      const ChainPlan::Step& step = plan_.steps[index];
      Block& home = step.slot < 0 ? latest : slots[step.slot];
      // A conversion has nothing to compute once its input is read.
      const bool converts = step.function == identity_ && step.arguments[0].from == kInput;
      Arguments x = {};
      for (int i = 0; i < kMostScalarArguments && step.arguments[i].from != kNowhere; ++i) {
        const auto [from, position] = step.arguments[i];
        x[i] = spares[i].data();
        if (from == kInput) {
          x[i] = Read(launch, position, begin, count, converts ? home : spares[i]);
        } else if (from == kPreviousStep) {
          x[i] = result;
        } else if (from == kSlot) {
          x[i] = waiting[position];
        } else if (from == kFactor) {
          Fill(step.factor, count, spares[i].data());
        } else {
          DrawDropout(launch, begin, count, spares[i]);
        }
      }

      const bool stores_bools = step.output >= 0 && plan_.output_is_bool[step.output];
      const FloatPointer output = step.output < 0 || stores_bools
                                      ? FloatPointer()
                                      : float_operands_.Output(launch, step.output) + begin;
      float* y = output && !output.is_bf16 ? output.floats() : home.data();
      if (!converts) kLoops[step.function].run(x, count, y);
      result = converts ? x[0] : y;
      if (step.rounds) {
        RunVectors<RoundToBF16, 0>({result}, count, y);
        result = y;
      }
      if (step.slot >= 0) waiting[step.slot] = result;
      if (stores_bools) {
        StoreBools(result, count, launch.Output<uint8_t>(step.output) + begin);
      } else if (output && output.data != result) {
        ForEachVector(0, count, [=](auto lanes) { lanes.Store(lanes.Load(result), output); });
      }
    }
  }

  ChainPlan plan_;
  FloatOperands float_operands_;
  int identity_ = ScalarFunctionIndex(ops::kIdentity);
  int64_t cost_ = 0;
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
