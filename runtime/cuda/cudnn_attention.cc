// The only file that includes NVIDIA's frontend, which is slow to compile and throws exceptions.

#include "runtime/cuda/cudnn_attention.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <exception>
#include <memory>
#include <string>
#include <unordered_map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/byte_size.h"

namespace troupe::cuda {
namespace {

namespace frontend = cudnn_frontend;
using Description = std::shared_ptr<frontend::graph::Tensor_attributes>;
using Problem = CudnnAttention::Problem;
using enum CudnnAttention::Tensor;

// cuDNN numbers tensors from 1.
int64_t IdOf(int tensor) { return tensor + 1; }

void Describe(frontend::graph::Tensor_attributes& description, const Problem& problem,
              CudnnAttention::Tensor tensor) {
  const auto as = [&](const Problem::Strides& strides, int64_t heads, int64_t rows, int64_t width) {
    description.set_dim({problem.batch, heads, rows, width})
        .set_stride({strides[0], strides[1], strides[2], 1});
  };
  description.set_uid(IdOf(tensor));
  if (tensor == kQ || tensor == kDq) {
    as(problem.q_strides, problem.heads(), problem.queries, problem.width);
  } else if (tensor == kK || tensor == kDk) {
    as(problem.k_strides, problem.groups, problem.keys, problem.width);
  } else if (tensor == kV || tensor == kDv) {
    as(problem.v_strides, problem.groups, problem.keys, problem.value_width);
  } else if (tensor == kY || tensor == kDy) {
    as(problem.y_strides, problem.heads(), problem.queries, problem.value_width);
  } else if (tensor == kLogSumExp) {
    as({problem.heads() * problem.queries, problem.queries, 1}, problem.heads(), problem.queries,
       1);
    description.set_data_type(frontend::DataType_t::FLOAT);
  } else if (tensor == kBias || tensor == kDropoutMask || tensor == kDbias) {
    const auto [samples, heads, queries] =
        tensor == kBias ? problem.bias.value()
                        : std::array{problem.batch, problem.heads(), problem.queries};
    const int64_t row = problem.RowOf(tensor);
    description.set_dim({samples, heads, queries, problem.keys})
        .set_stride({heads * queries * row, queries * row, row, 1});
  } else {
    as({1, 1, 1}, 1, 1, 1);
    description.set_data_type(frontend::DataType_t::INT32);
  }
}

void AddOperation(frontend::graph::Graph& graph, const Problem& problem) {
  const auto input = [&](CudnnAttention::Tensor tensor) {
    frontend::graph::Tensor_attributes description;
    Describe(description, problem, tensor);
    return graph.tensor(description);
  };
  const auto output = [&](const Description& description, CudnnAttention::Tensor tensor) {
    Describe(description->set_output(true), problem, tensor);
  };
  const auto with_masks = [&](auto attributes) {
    attributes.set_attn_scale(problem.scale)
        .set_diagonal_alignment(frontend::DiagonalAlignment_t::TOP_LEFT);
    if (problem.left_bound) attributes.set_diagonal_band_left_bound(*problem.left_bound);
    if (problem.right_bound) attributes.set_diagonal_band_right_bound(*problem.right_bound);
    if (problem.bias) attributes.set_bias(input(kBias));
    if (problem.has_lengths) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(input(kQueryLengths))
          .set_seq_len_kv(input(kKeyLengths));
    }
    return attributes;
  };
  graph.set_io_data_type(frontend::DataType_t::BFLOAT16)
      .set_intermediate_data_type(frontend::DataType_t::FLOAT)
      .set_compute_data_type(frontend::DataType_t::FLOAT);
  const auto number = [](float value) {
    return std::make_shared<frontend::graph::Tensor_attributes>(value);
  };
  if (!problem.backward) {
    auto attributes = with_masks(frontend::graph::SDPA_attributes().set_generate_stats(true));
    if (problem.kept_scale)
      attributes.set_dropout(input(kDropoutMask), number(*problem.kept_scale));
    const auto results = graph.sdpa(input(kQ), input(kK), input(kV), attributes);
    output(results[0], kY);
    output(results[1], kLogSumExp);
    return;
  }
  auto attributes =
      with_masks(frontend::graph::SDPA_backward_attributes().set_deterministic_algorithm(
          problem.deterministic));
  if (problem.kept_scale) {
    attributes.set_dropout(input(kDropoutMask), number(*problem.kept_scale),
                           number(1 / *problem.kept_scale));
  }
  if (problem.has_dbias) attributes.set_dbias(input(kDbias));
  const auto gradients = graph.sdpa_backward(input(kQ), input(kK), input(kV), input(kY), input(kDy),
                                             input(kLogSumExp), attributes);
  output(gradients[0], kDq);
  output(gradients[1], kDk);
  output(gradients[2], kDv);
}

absl::Status StatusOf(frontend::error_t error) {
  if (error.is_good()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(
      "cuDNN says: ",
      absl::StrReplaceAll(absl::StripAsciiWhitespace(error.get_message()), {{"\n", " "}})));
}

template <typename Work>
absl::Status Catching(Work work) {
  try {
    return work();
  } catch (const std::exception& error) {
    return absl::InternalError(absl::StrCat("cuDNN says: ", error.what()));
  }
}

// cuDNN compiles its attention kernels at run time. Without the compiler it only says that it has
// no engine.
absl::Status CheckNvrtc() {
  const std::string name = absl::StrCat("libnvrtc.so.", CUDART_VERSION / 1000);
  void* library = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) return absl::NotFoundError(dlerror());
  dlclose(library);
  return absl::OkStatus();
}

absl::Status Build(frontend::graph::Graph& graph, cudnnHandle_t handle, int64_t& workspace_bytes) {
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.validate()));
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.build_operation_graph(handle)));
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.create_execution_plans({frontend::HeurMode_t::A})));
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.check_support()));
  TROUPE_RETURN_IF_ERROR(StatusOf(graph.build_plans()));
  // This includes what the frontend adds to the engine's own.
  return StatusOf(graph.get_workspace_size(workspace_bytes));
}

}  // namespace

absl::StatusOr<CudnnAttention> CudnnAttention::Prepare(cudnnHandle_t handle,
                                                       const Problem& problem) {
  const auto graph = std::make_shared<frontend::graph::Graph>();
  CudnnAttention attention;
  const absl::Status built = Catching([&] {
    cudnnSetStream(handle, nullptr);  // The stream of the last launch may be gone.
    AddOperation(*graph, problem);
    return Build(*graph, handle, attention.workspace_bytes);
  });
  if (!built.ok()) {
    const absl::Status nvrtc = CheckNvrtc();
    return absl::UnimplementedError(
        nvrtc.ok() ? std::string(built.message())
                   : absl::StrCat("cuDNN needs NVRTC: ", nvrtc.message(), "; ", built.message()));
  }
  if (attention.workspace_bytes > problem.workspace_limit) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cuDNN needs ", FormatBytes(attention.workspace_bytes),
                     " of workspace, and has ", FormatBytes(problem.workspace_limit)));
  }
  attention.start = [=](const Pointers& pointers, void* workspace, cudaStream_t stream) {
    if (cudnnSetStream(handle, stream) != CUDNN_STATUS_SUCCESS) {
      return absl::InternalError("cuDNN cannot select a stream");
    }
    return Catching([&] {
      std::unordered_map<int64_t, void*> by_id;
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        if (pointers[tensor] != nullptr) by_id[IdOf(tensor)] = pointers[tensor];
      }
      return StatusOf(graph->execute(handle, by_id, workspace));
    });
  };
  return attention;
}

}  // namespace troupe::cuda
