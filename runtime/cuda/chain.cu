// Arithmetic on floats, element by element. A thread takes a packet through all of a chain's steps
// in registers. All threads choose the same function at each step, so choosing costs little.

#include "job/kinds/chain.h"
#include "runtime/cuda/dropout.cuh"
#include "runtime/cuda/families.h"
#include "runtime/cuda/operations.cuh"
#include "runtime/cuda/packet.cuh"
#include "runtime/kernels/chain_plan.h"

namespace troupe::cuda {
namespace {

struct Operands {
  FloatPointer inputs[kMostChainInputs];
  FloatPointer outputs[kMostChainSteps];
  const StepCounters* counters;
};

// Whether every packet lies within one stretch of the walk's innermost axis.
__device__ bool HoldsPackets(const StridedLoop<1>& walk) {
  return walk.axes == 1 || walk.inner_size() % kPacket == 0;
}

// Fills a packet an element at a time, without unrolling `element`.
template <typename Element>
__device__ __forceinline__ Packet Gather(const Lanes& lanes, Element element) {
  Packet packet;
#pragma unroll 1
  for (int lane = 0; lane < lanes.count; ++lane) {
    const float value = element(lanes.first + lane);
    ForEachLane([&](int i) { packet.at[i] = i == lane ? value : packet.at[i]; });
  }
  return packet;
}

__device__ __forceinline__ Packet Read(const StridedLoop<1>& walk, FloatPointer input,
                                       const Lanes& lanes) {
  if (!HoldsPackets(walk)) return Gather(lanes, [&](int64_t i) { return input[walk.At(i).of[0]]; });
  const int64_t offset = walk.At(lanes.first).of[0];
  if (walk.inner_stride(0) != 0) return Lanes{offset, lanes.count}.Load(input);
  Packet packet;
  const float value = input[offset];
  ForEachLane([&](int i) { packet.at[i] = value; });
  return packet;
}

// A bit for each lane.
__device__ __forceinline__ unsigned KeptLanes(const DropoutMask& mask, const Operands& operands,
                                              const Lanes& lanes) {
  const bool runs = HoldsPackets(mask.loop) && mask.loop.inner_stride(0) == 1;
  const int lanes_per_draw = runs ? kWordsPerDraw : 1;
  unsigned kept = 0;
#pragma unroll 1
  for (int lane = 0; lane < lanes.count; lane += lanes_per_draw) {
    const int64_t index = mask.LogicalIndex(lanes.first + lane, operands.counters->micro_batch);
    kept |= (KeptBits(mask, index, operands.counters->step) & ((1U << lanes_per_draw) - 1)) << lane;
  }
  return kept;
}

template <typename Operation>
__device__ __forceinline__ void Map(Operation operation, Packet& a, const Packet& b) {
  ForEachLane([&](int i) {
    if constexpr (std::is_invocable_v<Operation, float>) {
      a.at[i] = operation(a.at[i]);
    } else {
      a.at[i] = operation(a.at[i], b.at[i]);
    }
  });
}

// Leaves the result in `a`.
__device__ __forceinline__ void Apply(const ChainStep& step, Packet& a, const Packet& b) {
  switch (step.function) {
    case ScalarFunction::kIdentity:
    case ScalarFunction::kDropout:
      return;
    case ScalarFunction::kNeg:
      return Map(Negate(), a, b);
    case ScalarFunction::kScale:
      return Map(Scale{step.factor}, a, b);
    case ScalarFunction::kRelu:
      return Map(Relu(), a, b);
    case ScalarFunction::kSilu:
      return Map(Silu(), a, b);
    case ScalarFunction::kTanh:
      return Map(Tanh(), a, b);
    case ScalarFunction::kSigmoid:
      return Map(Sigmoid(), a, b);
    case ScalarFunction::kGelu:
      return Map(Gelu(), a, b);
    case ScalarFunction::kTanhGelu:
      return Map(TanhGelu(), a, b);
    case ScalarFunction::kExp:
      return Map(Exp(), a, b);
    case ScalarFunction::kLog:
      return Map(Log(), a, b);
    case ScalarFunction::kSqrt:
      return Map(Sqrt(), a, b);
    case ScalarFunction::kRsqrt:
      return Map(InverseSqrt(), a, b);
    case ScalarFunction::kAdd:
      return Map(Add(), a, b);
    case ScalarFunction::kSub:
      return Map(Subtract(), a, b);
    case ScalarFunction::kMul:
      return Map(Multiply(), a, b);
    case ScalarFunction::kDiv:
      return Map(Divide(), a, b);
    case ScalarFunction::kReluBackward:
      return Map(ReluBackward(), a, b);
    case ScalarFunction::kSiluBackward:
      return Map(SiluBackward(), a, b);
    case ScalarFunction::kTanhBackward:
      return Map(TanhBackward(), a, b);
    case ScalarFunction::kSigmoidBackward:
      return Map(SigmoidBackward(), a, b);
    case ScalarFunction::kGeluBackward:
      return Map(GeluBackward(), a, b);
    case ScalarFunction::kTanhGeluBackward:
      return Map(TanhGeluBackward(), a, b);
  }
}

// As grid constants, the parameters can be indexed where they are, and no thread copies them.
__global__ void RunChain(const __grid_constant__ ChainPlan plan,
                         const __grid_constant__ Operands operands) {
  ForEachPacket(plan.count, [&](const Lanes& lanes) {
    Packet value = Read(plan.walks[0], operands.inputs[0], lanes);
#pragma unroll 1
    for (int index = 0; index < plan.length; ++index) {
      const ChainStep& step = plan.steps[index];
      Packet other = value;
      if (step.input >= 0) {
        const Packet read = Read(plan.walks[step.input], operands.inputs[step.input], lanes);
        ForEachLane([&](int i) {
          other.at[i] = step.swapped ? value.at[i] : read.at[i];
          value.at[i] = step.swapped ? read.at[i] : value.at[i];
        });
      }
      if (step.function == ScalarFunction::kDropout) {
        const unsigned kept = KeptLanes(plan.dropout, operands, lanes);
        ForEachLane([&](int i) {
          value.at[i] = (kept >> i & 1) != 0 ? value.at[i] * plan.dropout.kept_scale : 0;
        });
      }
      Apply(step, value, other);
      if (step.output >= 0) lanes.Store(value, operands.outputs[step.output]);
    }
  });
}

}  // namespace

KernelOrError NewChain(const KernelSpec& spec) {
  const GpuFunction<ChainPlan, Operands> run(RunChain);
  return KernelFrom(
      [run, plan = PlanChain(spec), float_operands = FloatOperands(spec)](const Launch& launch) {
        Operands operands = {.counters = launch.counters};
        for (size_t i = 0; i < launch.inputs.size(); ++i)
          operands.inputs[i] = float_operands.Input(launch, i);
        for (size_t i = 0; i < launch.outputs.size(); ++i)
          operands.outputs[i] = float_operands.Output(launch, i);
        return run.Start(*launch.stream, BlocksForPackets(plan.count), plan, operands);
      });
}

}  // namespace troupe::cuda
