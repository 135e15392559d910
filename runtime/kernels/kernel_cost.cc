// The counts of launches follow runtime/cuda/, and tests hold them against the emulator's.

#include "runtime/kernels/kernel_cost.h"

#include <algorithm>

#include "job/kinds/chain.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/images.h"
#include "job/kinds/indexing.h"
#include "job/kinds/layers.h"
#include "job/kinds/losses.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"
#include "job/kinds/sources.h"
#include "job/kinds/step.h"
#include "job/kinds/training.h"
#include "runtime/kernels/cudnn_form.h"
#include "runtime/kernels/gpu_parts.h"
#include "runtime/kernels/matmul_plan.h"
#include "runtime/kernels/strided_copy.h"

namespace troupe {
namespace {

int64_t BytesOf(const Operand& operand) {
  return ElementCount(operand.shape) * SizeOf(operand.dtype);
}

int64_t BytesOf(const std::vector<Operand>& operands) {
  int64_t bytes = 0;
  for (const Operand& operand : operands) bytes += BytesOf(operand);
  return bytes;
}

int64_t Bytes(const KernelSpec& spec) {
  const Op& op = spec.op;
  const int64_t read = BytesOf(spec.inputs);
  const int64_t written = BytesOf(spec.outputs);
  if (const std::optional<CopyPlan> plan = PlanCopies(spec)) {
    int64_t bytes = plan->zeroed_bytes.empty() ? 0 : written;
    for (const StridedCopy& copy : plan->copies) bytes += copy.loop.count * copy.element_bytes;
    return bytes + std::min(read, written);
  }
  // These touch only what their indices name.
  if (op.Is(ops::kEmbedding, ops::kGather, ops::kDynamicSlice))
    return BytesOf(spec.inputs[1]) + 2 * written;
  if (const auto* table = op.If<ops::Embedding>();
      table != nullptr && (table->addend || table->accumulates))
    return 3 * BytesOf(spec.inputs[0]) + BytesOf(spec.inputs[1]);
  // These read their outputs too, but for a BF16 copy.
  if (op.Is(ops::kSgdUpdate, ops::kAdamWUpdate)) {
    const int64_t copy =
        spec.outputs.back().dtype == DType::kBF16 ? BytesOf(spec.outputs.back()) : 0;
    return BytesOf(spec.inputs[2]) + 2 * written - copy;
  }
  if (op.Is(ops::kAccumulate, ops::kMovingAverage) ||
      (op.Is(ops::kMatmul) && op.As<ops::Matmul>().accumulates))
    return read + 2 * written;
  if (const auto* attention = op.If<ops::Attention>();
      attention != nullptr && attention->packed_heads)
    return read - 2 * BytesOf(spec.inputs[1]) + written;
  return read + written;
}

int64_t LaunchesOf(const ColumnTiling& tiling) {
  return tiling.blocks() == 0 ? 0 : tiling.parts == 1 ? 1 : 2;
}

int64_t ReductionLaunches(int64_t outputs, int64_t terms, Adjacent adjacent = Adjacent::kTerms) {
  return outputs == 0 ? 0 : ReductionParts(outputs, terms, adjacent) == 1 ? 1 : 2;
}

int64_t ReductionLaunches(const KernelSpec& spec) {
  const Reduction plan = PlanReduction(spec.inputs[0].shape, spec.op.As<ops::Reduce>().axes);
  if (spec.op.Is(ops::kSum) && IsFloat(spec.inputs[0].dtype)) {
    if (const std::optional<ColumnTiling> tiling = ColumnTiling::Of(plan))
      return LaunchesOf(*tiling);
    if (ReducesRuns(plan)) {
      return ReductionLaunches(plan.kept.count,
                               DivideRoundingUp(plan.reduced.count, ColumnTiling::kColumns));
    }
  }
  return ReductionLaunches(plan.kept.count, plan.reduced.count,
                           plan.ReducesInnermost() ? Adjacent::kTerms : Adjacent::kOutputs);
}

int64_t BatchNormLaunches(const KernelSpec& spec) {
  const Op& op = spec.op;
  const bool last = op.Is(ops::kChannelSum) ? op.As<ops::ChannelSum>().channels_last
                                            : op.As<ops::BatchNorm>().channels_last;
  const Shape& shape = spec.inputs[0].shape;
  const AxisSplit x = last ? SplitAtLastAxis(shape) : SplitAtAxis(shape, 1);
  const int64_t sum =
      x.inner == 1
          ? LaunchesOf(ColumnTiling(1, x.outer, x.size))
          : ReductionLaunches(x.size, x.outer * DivideRoundingUp(x.inner, ColumnTiling::kColumns));
  const int64_t gradients = x.inner == 1 ? sum : 2 * sum;
  const int64_t map = ElementCount(shape) > 0 ? 1 : 0;
  if (op.Is(ops::kChannelSum)) return sum;
  if (op.Is(ops::kBatchNormSums)) return gradients;
  return 2 * sum + map + (op.Is(ops::kLocalBatchNormBackward) ? gradients : x.size > 0 ? 2 : 0);
}

KernelCost ProductCost(const KernelSpec& spec) {
  const auto& matmul = spec.op.As<ops::Matmul>();
  const MatmulPlan plan = PlanMatmul(spec);
  int64_t launches = std::ssize(plan.calls) * DivideRoundingUp(plan.gemm.batch, kLongestGpuBatch);
  if (BytesOf(spec.outputs[0]) > 0) {
    // One kernel clears the total at the first micro-batch. Another copies the bias, or does all
    // that cuBLASLt cannot.
    const bool fuses =
        launches == 1 && plan.gemm.batch == 1 &&
        (!matmul.preactivation || (matmul.activation == ops::kTanhGelu && plan.gemm.n % 8 == 0));
    if (matmul.accumulates || matmul.bias || (matmul.activation && !fuses)) ++launches;
  }
  return {.launches = launches,
          .library = true,
          .tensor_cores = matmul.mode.tf32 || spec.inputs[0].dtype == DType::kBF16};
}

KernelCost AttentionCost(const KernelSpec& spec) {
  const CudnnForm form(spec);
  const AttentionGeometry& shape = form.geometry;
  const int64_t rows = shape.batch * shape.heads * shape.queries > 0 ? 1 : 0;
  const int64_t tiled =
      rows + (form.backward && shape.batch * shape.groups * shape.keys > 0 ? 2 : 0);
  if (!form.applies || !form.obstacle.empty()) return {.launches = tiled};
  const int64_t groups =
      form.GroupsWithin(spec.workspace_bytes.value_or(WorkspaceBytes(DeviceKind::kCuda, 1)));
  const int64_t slices = DivideRoundingUp(shape.batch, form.SamplesOf(groups)) *
                         DivideRoundingUp(shape.groups, groups);
  return {.launches = slices * (form.stages ? 3 : 1) + (form.mends_blind ? tiled : 0),
          .library = true,
          .tensor_cores = true};
}

// Of the kinds that call no library.
int64_t Launches(const KernelSpec& spec) {
  const Op& op = spec.op;
  if (const std::optional<CopyPlan> plan = PlanCopies(spec))
    return std::ranges::count(plan->copies, false, &StridedCopy::is_plain);
  if (op.Is(ops::kLiteral)) return 0;
  if (op.Is(ops::kSum, ops::kMax)) return ReductionLaunches(spec);
  if (op.Is(ops::kChannelSum) || op.If<ops::BatchNorm>() != nullptr) return BatchNormLaunches(spec);
  if (op.Is(ops::kLayerNormBackward, ops::kRmsNormBackward))
    return LaunchesOf(ColumnTiling::Of(spec.inputs[0].shape, true));
  if (op.Is(ops::kChain) && std::ranges::any_of(op.As<ops::Chain>().steps, &ChainStep::sums))
    return LaunchesOf(ColumnTiling::Of(spec.outputs[0].shape));
  if (op.Is(ops::kSquaredNorm))
    return 2 * DivideRoundingUp(std::ssize(spec.inputs), kTensorsInGpuLaunch);
  if (op.Is(ops::kCountLabels)) return ReductionLaunches(1, ElementCount(spec.inputs[0].shape));
  const auto one_for = [](const Operand& operand) { return BytesOf(operand) > 0 ? 1 : 0; };
  // A launch of their own checks the ids or the labels.
  if (op.Is(ops::kCrossEntropySum))
    return one_for(spec.inputs[1]) + ReductionLaunches(1, ElementCount(spec.inputs[1].shape));
  if (op.Is(ops::kCrossEntropyTokens, ops::kEmbedding, ops::kGather, ops::kGatherBackward,
            ops::kScatter, ops::kDynamicSlice, ops::kDynamicUpdate, ops::kFloorDivide))
    return 2 * one_for(spec.inputs[1]);
  if (op.Is(ops::kEmbeddingBackward) && op.As<ops::Embedding>().accumulates)
    return 2 * one_for(spec.outputs[0]);
  if (op.Is(ops::kCrossEntropyAndGradient)) return 2 * one_for(spec.inputs[2]);
  if (op.Is(ops::kRoutedMatmul, ops::kRoutedMatmulBackwardWeight))
    return op.Is(ops::kRoutedMatmul) ? 3 : 2;
  return one_for(op.Is(ops::kCountCorrect) ? spec.inputs[1] : spec.outputs[0]);
}

KernelCost GpuCost(const KernelSpec& spec) {
  if (spec.op.Is(ops::kMatmul)) return ProductCost(spec);
  if (spec.op.Is(ops::kContract)) return ProductCost(ContractAsMatmul(spec));
  if (spec.op.If<ops::Attention>() != nullptr) return AttentionCost(spec);
  if (const auto* convolution = spec.op.If<ops::Convolution>()) {
    return {.launches = BytesOf(spec.inputs[0]) > 0 && BytesOf(spec.outputs[0]) > 0 ? 1 : 0,
            .library = true,
            .tensor_cores = convolution->mode.tf32 || spec.inputs[0].dtype == DType::kBF16};
  }
  return {.launches = Launches(spec)};
}

}  // namespace

KernelCost CostOf(const KernelSpec& spec, DeviceKind device) {
  KernelCost cost = device == DeviceKind::kCuda ? GpuCost(spec) : KernelCost();
  cost.bytes = Bytes(spec);
  return cost;
}

}  // namespace troupe
