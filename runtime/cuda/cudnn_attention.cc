// The only file that includes NVIDIA's frontend, which is slow to compile and throws exceptions.

#include "runtime/cuda/cudnn_attention.h"

#include <cudnn_frontend.h>

#include <exception>
#include <memory>
#include <unordered_map>
#include <vector>

namespace troupe::cuda {
namespace {

namespace frontend = cudnn_frontend;
using Description = std::shared_ptr<frontend::graph::Tensor_attributes>;
using enum CudnnAttention::Tensor;

// cuDNN numbers tensors from 1.
int64_t IdOf(int tensor) { return tensor + 1; }

void Describe(frontend::graph::Tensor_attributes& description, const AttentionGeometry& geometry,
              CudnnAttention::Tensor tensor) {
  const auto as = [&](const HeadRows& rows, int64_t heads, int64_t length, int64_t width) {
    description.set_dim({geometry.batch, heads, length, width})
        .set_stride({rows.sample_stride, rows.head_stride, rows.row_stride, 1});
  };
  description.set_uid(IdOf(tensor));
  if (tensor == kQ || tensor == kDq) {
    as(geometry.q_rows, geometry.heads, geometry.queries, geometry.width);
  } else if (tensor == kK || tensor == kDk) {
    as(geometry.k_rows, geometry.groups, geometry.keys, geometry.width);
  } else if (tensor == kV || tensor == kDv) {
    as(geometry.v_rows, geometry.groups, geometry.keys, geometry.value_width);
  } else if (tensor == kY || tensor == kDy) {
    as(geometry.y_rows, geometry.heads, geometry.queries, geometry.value_width);
  } else {
    as({.sample_stride = geometry.heads * geometry.queries,
        .head_stride = geometry.queries,
        .row_stride = 1},
       geometry.heads, geometry.queries, 1);
    description.set_data_type(frontend::DataType_t::FLOAT);
  }
}

void AddOperation(frontend::graph::Graph& graph, const AttentionGeometry& geometry,
                  const CudnnAttention::Settings& settings) {
  const auto input = [&](CudnnAttention::Tensor tensor) {
    frontend::graph::Tensor_attributes description;
    Describe(description, geometry, tensor);
    return graph.tensor(description);
  };
  const auto output = [&](const Description& description, CudnnAttention::Tensor tensor) {
    Describe(description->set_output(true), geometry, tensor);
  };
  graph.set_io_data_type(frontend::DataType_t::BFLOAT16)
      .set_intermediate_data_type(frontend::DataType_t::FLOAT)
      .set_compute_data_type(frontend::DataType_t::FLOAT);
  if (!settings.backward) {
    const auto results = graph.sdpa(input(kQ), input(kK), input(kV),
                                    frontend::graph::SDPA_attributes()
                                        .set_generate_stats(true)
                                        .set_attn_scale(geometry.scale)
                                        .set_causal_mask(geometry.causal));
    output(results[0], kY);
    output(results[1], kLogSumExp);
    return;
  }
  const auto gradients =
      graph.sdpa_backward(input(kQ), input(kK), input(kV), input(kY), input(kDy), input(kLogSumExp),
                          frontend::graph::SDPA_backward_attributes()
                              .set_deterministic_algorithm(settings.deterministic)
                              .set_attn_scale(geometry.scale)
                              .set_causal_mask(geometry.causal));
  output(gradients[0], kDq);
  output(gradients[1], kDk);
  output(gradients[2], kDv);
}

absl::Status StatusOf(frontend::error_t error, absl::StatusCode code) {
  if (error.is_good()) return absl::OkStatus();
  return {code, absl::StrCat("cuDNN's attention: ", error.get_message())};
}

template <typename Work>
absl::Status Catching(Work work) {
  try {
    return work();
  } catch (const std::exception& error) {
    return absl::InternalError(absl::StrCat("cuDNN's attention: ", error.what()));
  }
}

absl::Status Build(frontend::graph::Graph& graph, cudnnHandle_t handle, int64_t workspace_limit,
                   int64_t& workspace_bytes) {
  constexpr auto kUnsupported = absl::StatusCode::kUnimplemented;
  constexpr auto kTooLarge = absl::StatusCode::kNotFound;
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.validate(), kUnsupported));
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.build_operation_graph(handle), kUnsupported));
  TROUPE_RETURN_IF_ERROR(
      StatusOf(graph.create_execution_plans({frontend::HeurMode_t::A}), kUnsupported));
  graph.deselect_workspace_greater_than(workspace_limit);
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.check_support(), kTooLarge));
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.build_plans(), kTooLarge));
  // The frontend adds workspace of its own to the engine's.
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.get_workspace_size(workspace_bytes), kUnsupported));
  return workspace_bytes <= workspace_limit ? absl::OkStatus()
                                            : absl::NotFoundError("the workspace is too small");
}

}  // namespace

absl::StatusOr<CudnnAttention> CudnnAttention::Prepare(cudnnHandle_t handle,
                                                       const AttentionGeometry& geometry,
                                                       const Settings& settings) {
  const auto graph = std::make_shared<frontend::graph::Graph>();
  CudnnAttention attention;
  TROUPE_RETURN_IF_ERROR(Catching([&] {
    cudnnSetStream(handle, nullptr);  // The stream of the last launch may be gone.
    AddOperation(*graph, geometry, settings);
    return Build(*graph, handle, settings.workspace_limit, attention.workspace_bytes);
  }));
  attention.start = [=, tensors = settings.backward ? kTensors : kDy](
                        const Pointers& pointers, void* workspace, cudaStream_t stream) {
    if (cudnnSetStream(handle, stream) != CUDNN_STATUS_SUCCESS) {
      return absl::InternalError("cuDNN cannot select a stream");
    }
    return Catching([&] {
      std::unordered_map<int64_t, void*> by_id;
      for (int tensor = 0; tensor < tensors; ++tensor) by_id[IdOf(tensor)] = pointers[tensor];
      return StatusOf(graph->execute(handle, by_id, workspace), absl::StatusCode::kInternal);
    });
  };
  return attention;
}

}  // namespace troupe::cuda
