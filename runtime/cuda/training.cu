#include <algorithm>
#include <vector>

#include "job/kinds/step.h"
#include "job/kinds/training.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/reducer.cuh"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/update_factors.h"

namespace troupe::cuda {
namespace {

__global__ void ReadFault(const Fault* fault, float* y) {
  if (ThreadIndex() == 0) *y = fault->kernel != 0 ? 1 : 0;
}

__global__ void ComputeFactors(double clip_norm, const float* squared_norm, const float* faults,
                               ops::UpdateFactors* factors) {
  if (ThreadIndex() == 0) *factors = FactorsOf(clip_norm, *squared_norm, *faults);
}

// Tensors that share a launch.
struct TensorBatch {
  static constexpr int kCapacity = kTensorsInGpuLaunch;
  int size = 0;
  int64_t first_block[kCapacity + 1] = {};
  int64_t count[kCapacity] = {};
  const float* data[kCapacity] = {};

  constexpr int64_t blocks() const { return first_block[size]; }
};

// Writes a sum for each block.
__global__ void SumSquares(TensorBatch batch, float* __restrict__ sums) {
  ForEachBlock(batch.blocks(), [&](int64_t block) {
    int tensor = 0;
    while (block >= batch.first_block[tensor + 1]) ++tensor;
    const int64_t first = (block - batch.first_block[tensor]) * kBlockThreads + ThreadIndex();
    const int64_t step =
        (batch.first_block[tensor + 1] - batch.first_block[tensor]) * kBlockThreads;
    const float* data = batch.data[tensor];
    float sum = 0;
#pragma unroll 8
    for (int64_t i = first; i < batch.count[tensor]; i += step) sum += data[i] * data[i];
    sum = CombineThreads<Plus>(sum, kBlockThreads - 1);
    if (ThreadIndex() == 0) sums[block] = sum;
  });
}

// Adds up each tensor's blocks.
__global__ void SumBlocks(TensorBatch batch, const float* __restrict__ sums,
                          float* __restrict__ totals) {
  ForEachBlock(batch.size, [&](int64_t tensor) {
    float sum = 0;
    const int64_t end = batch.first_block[tensor + 1];
    for (int64_t i = batch.first_block[tensor] + ThreadIndex(); i < end; i += kBlockThreads) {
      sum += sums[i];
    }
    sum = CombineThreads<Plus>(sum, kBlockThreads - 1);
    if (ThreadIndex() == 0) totals[tensor] = sum;
  });
}

__global__ void SgdUpdate(bool nesterov, int64_t count,
                          const ops::UpdateFactors* __restrict__ factors,
                          const ops::UpdateSettings* __restrict__ row,
                          const float* __restrict__ gradient, float* __restrict__ variable,
                          float* __restrict__ velocity, uint16_t* __restrict__ copy) {
  if (factors->skip != 0) return;
  const ops::UpdateSettings settings = *row;
  const float rate = settings.scheduled_rate * settings.lr_scale;
  const float gradient_scale = factors->gradient_scale;
  ForEachElement(count, [&](int64_t i) {
    const float value = variable[i];
    float direction = gradient[i] * gradient_scale + settings.weight_decay * value;
    if (velocity != nullptr) {
      const float next_velocity = direction + settings.beta1 * velocity[i];
      velocity[i] = next_velocity;
      direction = nesterov ? direction + settings.beta1 * next_velocity : next_velocity;
    }
    const float next = value - rate * direction;
    variable[i] = next;
    if (copy != nullptr) copy[i] = ToBF16(next);
  });
}

template <bool kCoupledDecay>
__global__ void AdamWUpdate(int64_t count, const ops::UpdateFactors* __restrict__ factors,
                            const ops::UpdateSettings* __restrict__ row,
                            const float* __restrict__ gradient, float* __restrict__ variable,
                            float* __restrict__ first_moment, float* __restrict__ second_moment,
                            uint16_t* __restrict__ copy) {
  if (factors->skip != 0) return;
  const ops::UpdateSettings settings = *row;
  const float rate = settings.scheduled_rate * settings.lr_scale;
  const float kept = kCoupledDecay ? 1 : 1 - rate * settings.weight_decay;
  const float step_size = rate / settings.first_correction;
  const float first_rate = settings.one_minus_beta1;
  const float second_rate = settings.one_minus_beta2;
  const float gradient_scale = factors->gradient_scale;
  ForEachElement(count, [&](int64_t i) {
    const float value = variable[i];
    const float scaled = gradient[i] * gradient_scale;
    const float decayed = kCoupledDecay ? scaled + settings.weight_decay * value : scaled;
    const float first = first_moment[i] + first_rate * (decayed - first_moment[i]);
    const float second = (1 - second_rate) * second_moment[i] + second_rate * decayed * decayed;
    first_moment[i] = first;
    second_moment[i] = second;
    const float next = value * kept - step_size * first /
                                          (sqrtf(second) * settings.deviation_scale + settings.eps);
    variable[i] = next;
    if (copy != nullptr) copy[i] = ToBF16(next);
  });
}

KernelOrError NewReadFault(const KernelSpec& /*spec*/) {
  return KernelFrom([read = GpuFunction(ReadFault)](const Launch& launch) {
    return read.Start(*launch.stream, 1, launch.fault, launch.Output<float>(0));
  });
}

KernelOrError NewSquaredNorm(const KernelSpec& spec) {
  constexpr int64_t kFewestBlockElements = 64 * kBlockThreads;
  constexpr int64_t kMostTensorBlocks = 1024;
  std::vector<TensorBatch> batches;
  int64_t blocks = 0;
  for (const Operand& input : spec.inputs) {
    if (batches.empty() || batches.back().size == TensorBatch::kCapacity) batches.emplace_back();
    TensorBatch& batch = batches.back();
    const int64_t count = ElementCount(input.shape);
    const int64_t share =
        std::min(DivideRoundingUp(count, kFewestBlockElements), kMostTensorBlocks);
    batch.count[batch.size] = count;
    batch.first_block[batch.size + 1] = batch.blocks() + share;
    ++batch.size;
    blocks += share;
  }
  const GpuFunction sum_squares(SumSquares);
  const GpuFunction sum_blocks(SumBlocks);
  return KernelFrom([=](const Launch& launch) -> absl::Status {
    std::span<std::byte> workspace = launch.workspace;
    TROUPE_ASSIGN_OR_RETURN(void* scratch, TakeScratch(workspace, blocks * sizeof(float)));
    auto* sums = static_cast<float*>(scratch);
    size_t input = 0;
    for (TensorBatch batch : batches) {
      float* totals = launch.Output<float>(0) + input;
      for (int i = 0; i < batch.size; ++i) batch.data[i] = launch.Input<float>(input++);
      TROUPE_RETURN_IF_ERROR(sum_squares.Start(*launch.stream, batch.blocks(), batch, sums));
      TROUPE_RETURN_IF_ERROR(sum_blocks.Start(*launch.stream, batch.size, batch, sums, totals));
      sums += batch.blocks();
    }
    return absl::OkStatus();
  });
}

KernelOrError NewUpdateFactors(const KernelSpec& spec) {
  const GpuFunction compute(ComputeFactors);
  return KernelFrom([=, clip_norm = spec.op.As<ops::Clipping>().clip_norm](const Launch& launch) {
    return compute.Start(*launch.stream, 1, clip_norm, launch.Input<float>(0),
                         launch.Input<float>(1), launch.Output<ops::UpdateFactors>(0));
  });
}

KernelOrError NewSgdUpdate(const KernelSpec& spec) {
  const GpuFunction update(SgdUpdate);
  const auto op = spec.op.As<ops::Sgd>();
  const int64_t count = ElementCount(spec.outputs[0].shape);
  return KernelFrom([=](const Launch& launch) {
    return update.Start(*launch.stream, BlocksForElements(count), op.nesterov, count,
                        launch.Input<ops::UpdateFactors>(0),
                        launch.Input<ops::UpdateSettings>(1) + op.row, launch.Input<float>(2),
                        launch.Output<float>(0), launch.Output<float>(op.velocity),
                        launch.Output<uint16_t>(op.bf16_copy));
  });
}

KernelOrError NewAdamWUpdate(const KernelSpec& spec) {
  const auto op = spec.op.As<ops::AdamW>();
  const GpuFunction update(op.coupled_decay ? AdamWUpdate<true> : AdamWUpdate<false>);
  const int64_t count = ElementCount(spec.outputs[0].shape);
  return KernelFrom([=](const Launch& launch) {
    return update.Start(*launch.stream, BlocksForElements(count), count,
                        launch.Input<ops::UpdateFactors>(0),
                        launch.Input<ops::UpdateSettings>(1) + op.row, launch.Input<float>(2),
                        launch.Output<float>(0), launch.Output<float>(1), launch.Output<float>(2),
                        launch.Output<uint16_t>(op.bf16_copy));
  });
}

}  // namespace

void AddTrainingKernels(KernelTable& table) {
  table.Add(ops::kReadFault, NewReadFault);
  table.Add(ops::kSquaredNorm, NewSquaredNorm);
  table.Add(ops::kUpdateFactors, NewUpdateFactors);
  table.Add(ops::kSgdUpdate, {{kFloats}, {kFloats, kF32OrBF16}}, NewSgdUpdate);
  table.Add(ops::kAdamWUpdate, {{kFloats}, {kFloats, kFloats, kFloats, kF32OrBF16}},
            NewAdamWUpdate);
}

}  // namespace troupe::cuda
