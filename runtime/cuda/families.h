// Each function adds the CUDA kernels of one source file. job/kinds/ says what they compute.
#pragma once

#include <cstdint>

#include "job/kinds/device_kind.h"
#include "runtime/kernels/kernel_table.h"

namespace troupe::cuda {

inline constexpr int64_t kWorkspaceBytes = WorkspaceBytes(DeviceKind::kCuda, 1);

KernelOrError NewChain(const KernelSpec& spec);
// For what cuDNN does not take. They compute without tensor cores. With `only_blind`, they replace
// only those results of cuDNN's to which a query that sees no key contributes.
KernelOrError NewTiledAttention(const KernelSpec& spec, bool only_blind);
KernelOrError NewTiledAttentionBackward(const KernelSpec& spec, bool only_blind);
// For both routed kinds. It too computes without tensor cores.
KernelOrError NewRoutedMatmul(const KernelSpec& spec);

void AddArgmaxKernels(KernelTable& table);
void AddBatchNormKernels(KernelTable& table);
void AddCopyKernels(KernelTable& table);
void AddCumsumKernel(KernelTable& table);
void AddElementwiseKernels(KernelTable& table);
void AddEmbeddingKernels(KernelTable& table);
void AddIndexingKernels(KernelTable& table);
void AddLossKernels(KernelTable& table);
void AddNormalizationKernels(KernelTable& table);
void AddPoolingKernels(KernelTable& table);
void AddPositionKernels(KernelTable& table);
void AddReductionKernels(KernelTable& table);
void AddRotaryKernel(KernelTable& table);
void AddSoftmaxKernels(KernelTable& table);
void AddTrainingKernels(KernelTable& table);
void AddUniformKernel(KernelTable& table);

}  // namespace troupe::cuda
