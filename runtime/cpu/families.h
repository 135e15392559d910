// The CPU's kernels, a file for each family. Those written with Highway are compiled once for each
// instruction set, and add the best version that this processor can run.
#pragma once

#include "runtime/kernels/kernel_table.h"

namespace troupe {

KernelOrError NewChain(const KernelSpec& spec);
// For less, equal and where.
KernelOrError NewIntegerLogic(const KernelSpec& spec);

// For images whose channels are last.
KernelOrError NewChannelsLastPooling(const KernelSpec& spec);

// `threads` is the size of the team that will run the kernels, and `multiplies_bf16` is
// as for NewCpuDevice.
void AddArithmeticKernels(KernelTable& table);
void AddAttentionKernels(KernelTable& table, bool multiplies_bf16);
void AddBatchNormKernels(KernelTable& table);
void AddConversionKernels(KernelTable& table);
void AddConvolutionKernels(KernelTable& table, int threads, bool multiplies_bf16);
void AddCopyKernels(KernelTable& table);
void AddEmbeddingKernels(KernelTable& table);
void AddIndexingKernels(KernelTable& table);
void AddLossKernels(KernelTable& table);
void AddMatmulKernels(KernelTable& table, int threads);
void AddNormalizationKernels(KernelTable& table);
void AddPoolingKernels(KernelTable& table);
void AddPositionKernels(KernelTable& table);
void AddReductionKernels(KernelTable& table);
void AddRotaryKernels(KernelTable& table);
void AddRoutedMatmulKernels(KernelTable& table);
void AddScanKernels(KernelTable& table);
void AddSourceKernels(KernelTable& table);
void AddTrainingKernels(KernelTable& table);

}  // namespace troupe
