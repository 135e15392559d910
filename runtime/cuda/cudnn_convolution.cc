#include "runtime/cuda/cudnn_convolution.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/byte_size.h"

namespace troupe::cuda {
namespace {

// What a launch calls x, the weight and y.
constexpr std::array<int64_t, 3> kTensorIds = {1, 2, 3};

// cuDNN has a descriptor for each result, each with its own names for the same attributes.
struct OperationNames {
  cudnnBackendDescriptorType_t type;
  CudnnDescriptor::Name x, weight, y, window, alpha, beta;
};

// By Convolution::Result.
constexpr std::array<OperationNames, 3> kOperations = {{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
}};

// cuDNN names the channels second, and learns from the strides where they are stored.
CudnnDescriptor DescribeTensor(int64_t id, const Shape& shape, const Convolution& convolution) {
  const Shape strides = convolution.channels_last ? Shape{shape[2] * shape[3] * shape[1], 1,
                                                          shape[3] * shape[1], shape[1]}
                                                  : RowMajorStrides(shape);
  return CudnnDescriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE,
           convolution.dtype == DType::kBF16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT)
      .SetIntegers(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
      .SetIntegers(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, convolution.alignment)
      .Finalize();
}

// cuDNN tells the number of groups from the channels of x and of the weight.
CudnnDescriptor DescribeWindow(const WindowAxis& height, const WindowAxis& width) {
  const Shape padding = {height.padding, width.padding};
  return CudnnDescriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT)
      .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
      .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, int64_t{2})
      .SetIntegers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding)
      .SetIntegers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding)
      .SetIntegers(CUDNN_ATTR_CONVOLUTION_DILATIONS, Shape{height.dilation, width.dilation})
      .SetIntegers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Shape{height.stride, width.stride})
      .Finalize();
}

CudnnDescriptor DescribeOperation(const Convolution& convolution) {
  const OperationNames& names = kOperations[static_cast<size_t>(convolution.result)];
  return CudnnDescriptor(names.type)
      .Set(names.x, DescribeTensor(kTensorIds[0], convolution.x(), convolution))
      .Set(names.weight, DescribeTensor(kTensorIds[1], convolution.weight(), convolution))
      .Set(names.y, DescribeTensor(kTensorIds[2], convolution.y(), convolution))
      .Set(names.window, DescribeWindow(convolution.height, convolution.width))
      .Set(names.alpha, 1.0F)
      .Set(names.beta, convolution.accumulate ? 1.0F : 0.0F)
      .Finalize();
}

// Engine configurations, the most promising first.
absl::StatusOr<std::vector<CudnnDescriptor>> Candidates(const CudnnDescriptor& graph,
                                                        cudnnBackendHeurMode_t mode) {
  const CudnnDescriptor heuristic = CudnnDescriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                                        .Set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                                        .Set(CUDNN_ATTR_ENGINEHEUR_MODE, mode)
                                        .Finalize();
  TROUPE_ASSIGN_OR_RETURN(const int64_t count, heuristic.CountParts(CUDNN_ATTR_ENGINEHEUR_RESULTS));
  return heuristic.Parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count);
}

bool IsAllowed(const CudnnDescriptor& configuration, const Convolution& convolution) {
  std::vector unwanted = {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
                          CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION};
  // On tensor cores, float32 is TF32.
  if (convolution.dtype == DType::kF32 && !convolution.tf32) {
    unwanted.push_back(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  }
  if (!convolution.nondeterministic) unwanted.push_back(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
  const auto engines =
      configuration.Parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
  if (!engines.ok() || engines->empty()) return false;
  const auto notes = engines->front().NumericalNotes();
  if (!notes.ok() || std::ranges::find_first_of(*notes, unwanted) != notes->end()) return false;
  return !convolution.on_tensor_cores ||
         std::ranges::count(*notes, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) > 0;
}

}  // namespace

absl::StatusOr<CudnnConvolution> CudnnConvolution::Prepare(CudnnHandle handle,
                                                           const Convolution& convolution) {
  // The stream of the last launch may be gone.
  TROUPE_RETURN_IF_ERROR(CudnnStatus(cudnnSetStream(handle.get(), nullptr), "select a stream"));
  const CudnnDescriptor graph =
      CudnnDescriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
          .Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, DescribeOperation(convolution))
          .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle.get())
          .Finalize();
  // A heuristic or an engine that fails does not support this convolution; another may.
  absl::Status last_failure;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    const absl::StatusOr<std::vector<CudnnDescriptor>> candidates = Candidates(graph, mode);
    if (!candidates.ok()) {
      last_failure = candidates.status();
      continue;
    }
    for (const CudnnDescriptor& configuration : *candidates) {
      if (!IsAllowed(configuration, convolution)) continue;
      CudnnDescriptor plan = CudnnDescriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                                 .Set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
                                 .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle.get())
                                 .Finalize();
      const absl::StatusOr<int64_t> bytes = plan.Integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
      if (!bytes.ok()) {
        last_failure = bytes.status();
      } else if (*bytes <= convolution.workspace_limit) {
        return CudnnConvolution(std::move(handle), std::move(plan), *bytes);
      }
    }
  }
  return absl::NotFoundError(
      absl::StrCat("cuDNN has no engine, of those that the job allows, that convolves ",
                   ToString(convolution.x()), " with ", ToString(convolution.weight()), " in ",
                   FormatBytes(convolution.workspace_limit), " of workspace",
                   last_failure.ok() ? "" : "; ", last_failure.message()));
}

absl::Status CudnnConvolution::Start(const Operands& operands, cudaStream_t stream) const {
  const std::array<const void*, 3> pointers = {operands.x, operands.weight, operands.y};
  CudnnDescriptor arguments(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  arguments.SetPointers(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers)
      .SetIntegers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, kTensorIds)
      .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, operands.workspace)
      .Finalize();
  TROUPE_RETURN_IF_ERROR(CudnnStatus(arguments.status(), "take a convolution's operands"));
  TROUPE_RETURN_IF_ERROR(CudnnStatus(cudnnSetStream(handle_.get(), stream), "select a stream"));
  return CudnnStatus(cudnnBackendExecute(handle_.get(), plan_.get(), arguments.get()), "convolve");
}

}  // namespace troupe::cuda
