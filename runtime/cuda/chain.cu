// Scalar functions of floats and BOOLs. A thread takes a packet through all of a chain's steps
// in registers. All threads choose the same function at each step, so choosing costs little.

#include <type_traits>

#include "job/kinds/chain.h"
#include "runtime/cuda/columns.cuh"
#include "runtime/cuda/dropout.cuh"
#include "runtime/cuda/families.h"
#include "runtime/cuda/packet.cuh"
#include "runtime/cuda/scalar_functions.cuh"
#include "runtime/kernels/chain_plan.h"

namespace troupe::cuda {
namespace {

using From = ChainPlan::From;

// The positions in the table of scalar functions.
enum class Function {
#define TROUPE_SCALAR_FUNCTION(Functor, ...) k##Functor,
#include "job/kinds/scalar_table.inc"
};

// A BOOL operand uses only the pointer's address.
struct Operands {
  FloatPointer inputs[kMostChainInputs];
  FloatPointer outputs[kMostChainSteps];
  const StepCounters* counters;
};

// Whether every packet lies within one run along the walk's innermost axis.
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

// Whether a packet of BOOLs is one 8-byte access.
__device__ bool IsWord(const uint8_t* bools, const Lanes& lanes) {
  return lanes.count == kPacket && reinterpret_cast<uintptr_t>(bools) % sizeof(uint64_t) == 0;
}

__device__ __forceinline__ Packet Read(const StridedLoop<1>& walk, FloatPointer input, bool is_bool,
                                       const Lanes& lanes) {
  const auto* bools = static_cast<const uint8_t*>(input.data);
  const auto element = [&](int64_t at) {
    return is_bool ? static_cast<float>(bools[at]) : input[at];
  };
  if (HoldsPackets(walk)) {
    const int64_t offset = walk.At(lanes.first).of[0];
    Packet packet;
    if (walk.inner_stride(0) == 0) {
      const float value = element(offset);
      ForEachLane([&](int i) { packet.at[i] = value; });
      return packet;
    }
    if (!is_bool) return Lanes{offset, lanes.count}.Load(input);
    if (IsWord(bools + offset, lanes)) {
      const uint64_t word = *reinterpret_cast<const uint64_t*>(bools + offset);
      ForEachLane([&](int i) { packet.at[i] = (word >> 8 * i & 1) != 0 ? 1.0F : 0.0F; });
      return packet;
    }
  }
  return Gather(lanes, [&](int64_t i) { return element(walk.At(i).of[0]); });
}

__device__ __forceinline__ void StoreBools(const Packet& packet, void* output, const Lanes& lanes) {
  uint8_t* bools = static_cast<uint8_t*>(output) + lanes.first;
  uint64_t word = 0;
  ForEachLane([&](int i) { word |= uint64_t{packet.at[i] != 0} << 8 * i; });
  if (IsWord(bools, lanes)) {
    *reinterpret_cast<uint64_t*>(bools) = word;
  } else {
    for (int i = 0; i < lanes.count; ++i) bools[i] = static_cast<uint8_t>(word >> 8 * i);
  }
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

template <typename Functor>
__device__ __forceinline__ void Map(Packet& a, const Packet& b, const Packet& c) {
  ForEachLane([&](int i) {
    if constexpr (std::is_invocable_v<Functor, float>) {
      a.at[i] = Functor()(a.at[i]);
    } else if constexpr (std::is_invocable_v<Functor, float, float>) {
      a.at[i] = Functor()(a.at[i], b.at[i]);
    } else {
      a.at[i] = Functor()(a.at[i], b.at[i], c.at[i]);
    }
  });
}

// Leaves the result in `a`.
__device__ __forceinline__ void Apply(int function, Packet& a, const Packet& b, const Packet& c) {
  switch (static_cast<Function>(function)) {
#define TROUPE_SCALAR_FUNCTION(Functor, ...) \
  case Function::k##Functor:                 \
    return Map<scalar::Functor>(a, b, c);
#include "job/kinds/scalar_table.inc"
  }
}

// Calls visit(packet) with the slot of this number, if there is one. Indexing the array by a number
// that is known only at run time would move it from registers to memory.
template <typename Visit>
__device__ __forceinline__ void WithSlot(Packet (&slots)[kChainSlots], int number, Visit visit) {
#pragma unroll
  for (int slot = 0; slot < kChainSlots; ++slot) {
    if (slot == number) visit(slots[slot]);
  }
}

// Calls add(sum, packet) for the steps whose columns are summed.
template <typename Add>
__device__ __forceinline__ void RunSteps(const ChainPlan& plan, const Operands& operands,
                                         const Lanes& lanes, Add add) {
  Packet value;
  Packet slots[kChainSlots];
  const auto fetch = [&](ChainPlan::Argument argument, Packet& into) {
    const int index = argument.index;
    if (argument.from == From::kInput) {
      into = Read(plan.walks[index], operands.inputs[index], plan.input_is_bool[index], lanes);
    } else if (argument.from == From::kSlot) {
      WithSlot(slots, index, [&](const Packet& slot) { into = slot; });
    }
  };
#pragma unroll 1
  for (int index = 0; index < plan.length; ++index) {
    const ChainPlan::Step& step = plan.steps[index];
    Packet second = value;
    Packet third = value;
    fetch(step.arguments[0], value);
    fetch(step.arguments[1], second);
    fetch(step.arguments[2], third);
    if (step.arguments[1].from == From::kFactor) {
      ForEachLane([&](int i) { second.at[i] = step.factor; });
    } else if (step.arguments[1].from == From::kDropout) {
      const unsigned kept = KeptLanes(plan.dropout, operands, lanes);
      ForEachLane(
          [&](int i) { second.at[i] = (kept >> i & 1) != 0 ? plan.dropout.kept_scale : 0; });
    }
    Apply(step.function, value, second, third);
    if (step.rounds) ForEachLane([&](int i) { value.at[i] = FromBF16(ToBF16(value.at[i])); });
    WithSlot(slots, step.slot, [&](Packet& slot) { slot = value; });
    add(step.sum, value);
    if (step.output < 0) continue;
    if (plan.output_is_bool[step.output]) {
      StoreBools(value, operands.outputs[step.output].data, lanes);
    } else {
      lanes.Store(value, operands.outputs[step.output]);
    }
  }
}

// As grid constants, the parameters can be indexed where they are, and no thread copies them.
__global__ void RunChain(const __grid_constant__ ChainPlan plan,
                         const __grid_constant__ Operands operands) {
  ForEachPacket(plan.count, [&](const Lanes& lanes) {
    RunSteps(plan, operands, lanes, [](int, const Packet&) {});
  });
}

__global__ void RunChainWithSums(const __grid_constant__ ChainPlan plan,
                                 const __grid_constant__ Operands operands, ColumnTiling tiling,
                                 SumTargets targets) {
  static_assert(kMostChainSums == 2);
  ForEachStrip(tiling, [&](const Strip& strip) {
    Packet first;
    Packet second;
    strip.ForEachRow([&](const Lanes& lanes) {
      RunSteps(plan, operands, lanes, [&](int sum, const Packet& value) {
        if (sum == 0) ForEachLane([&](int i) { first.at[i] += value.at[i]; });
        if (sum == 1) ForEachLane([&](int i) { second.at[i] += value.at[i]; });
      });
    });
    strip.StoreSums(first, targets.of[0]);
    strip.StoreSums(second, targets.of[1]);
  });
}

}  // namespace

KernelOrError NewChain(const KernelSpec& spec) {
  const ChainPlan plan = PlanChain(spec);
  const size_t stored = spec.outputs.size() - plan.sums;
  const auto bind = [=, float_operands = FloatOperands(spec)](const Launch& launch) {
    Operands operands = {.counters = launch.counters};
    for (size_t i = 0; i < launch.inputs.size(); ++i)
      operands.inputs[i] = float_operands.Input(launch, i);
    for (size_t i = 0; i < stored; ++i) operands.outputs[i] = float_operands.Output(launch, i);
    return operands;
  };
  if (plan.sums == 0) {
    const GpuFunction<ChainPlan, Operands> run(RunChain);
    return KernelFrom([=](const Launch& launch) {
      return run.Start(*launch.stream, BlocksForPackets(plan.count), plan, bind(launch));
    });
  }
  const GpuFunction<ChainPlan, Operands, ColumnTiling, SumTargets> run(RunChainWithSums);
  const ColumnSums sums(ColumnTiling::Of(spec.outputs[0].shape));
  return KernelFrom([=](const Launch& launch) {
    SumTargets results;
    for (int sum = 0; sum < plan.sums; ++sum) results.of[sum] = launch.Output<float>(stored + sum);
    return sums.Run(launch, results, [&](const SumTargets& targets) {
      return run.Start(*launch.stream, sums.tiling().blocks(), plan, bind(launch), sums.tiling(),
                       targets);
    });
  });
}

}  // namespace troupe::cuda
