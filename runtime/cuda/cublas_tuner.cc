#include "runtime/cuda/cublas_tuner.h"

#include <sys/file.h>

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "runtime/cuda/cuda_memory.h"
#include "runtime/cuda/cuda_status.h"
#include "runtime/cuda/cuda_stream.h"
#include "runtime/cuda/launch.h"

namespace troupe::cuda {
namespace {

// A line for each product, as in "KEY = 2". While this is open, all other ranks wait for it.
class ChoiceFile {
 public:
  absl::Status Open(const std::string& path) {
    path_ = path;
    file_.reset(std::fopen(path.c_str(), "ae"));
    if (file_ == nullptr || flock(fileno(file_.get()), LOCK_EX) != 0) return Failure();
    std::ifstream text(path);
    int number = 0;
    for (std::string line; std::getline(text, line);) {
      ++number;
      absl::StripAsciiWhitespace(&line);
      if (line.empty()) continue;
      const size_t mark = line.rfind(" = ");
      unsigned choice = 0;
      if (mark == std::string::npos || !absl::SimpleAtoi(line.substr(mark + 3), &choice)) {
        return Refusal("TROUPE_CUBLAS_TUNING: line ", number, " of ", path,
                       " is not a product and the number of its algorithm");
      }
      choices.emplace(line.substr(0, mark), choice);
    }
    return absl::OkStatus();
  }

  // A line's end comes before it, because an editor may drop the file's last.
  absl::Status Add(const std::string& key, int choice) {
    const std::string line = absl::StrCat(choices.empty() ? "" : "\n", key, " = ", choice);
    if (std::fputs(line.c_str(), file_.get()) < 0 || std::fflush(file_.get()) != 0)
      return Failure();
    return absl::OkStatus();
  }

  std::map<std::string, unsigned> choices;

 private:
  absl::Status Failure() const {
    return Refusal("TROUPE_CUBLAS_TUNING: cannot write ", path_, ": ",
                   std::generic_category().message(errno));
  }

  std::string path_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_ = {nullptr, std::fclose};
};

absl::StatusOr<std::shared_ptr<CUevent_st>> RecordEvent(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  TROUPE_RETURN_IF_ERROR(CudaStatus(cudaEventCreate(&event), "make an event"));
  const std::shared_ptr<CUevent_st> owner(event, cudaEventDestroy);
  TROUPE_RETURN_IF_ERROR(CudaStatus(cudaEventRecord(event, stream), "record an event"));
  return owner;
}

absl::StatusOr<float> Milliseconds(const CublasGemm& plan, const CublasGemm::Operands& operands,
                                   Stream& stream) {
  constexpr int kRuns = 5;
  cudaStream_t native = NativeStream(stream);
  TROUPE_RETURN_IF_ERROR(plan.Start(operands, native));  // This loads its kernel.
  TROUPE_ASSIGN_OR_RETURN(const auto start, RecordEvent(native));
  for (int run = 0; run < kRuns; ++run) TROUPE_RETURN_IF_ERROR(plan.Start(operands, native));
  TROUPE_ASSIGN_OR_RETURN(const auto end, RecordEvent(native));
  TROUPE_RETURN_IF_ERROR(stream.Synchronize());
  float milliseconds = 0;
  TROUPE_RETURN_IF_ERROR(
      CudaStatus(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "time a product"));
  return milliseconds;
}

absl::StatusOr<int> Fastest(int ordinal, const Gemm& gemm, int64_t workspace_bytes,
                            CublasGemm plan) {
  const auto bytes = [&](int64_t stride, int64_t elements, DType dtype) {
    return ((gemm.batch - 1) * stride + elements) * SizeOf(dtype);
  };
  const int64_t y_bytes = bytes(gemm.y_stride, gemm.m * gemm.n, gemm.result_dtype);
  std::vector<Buffer> memory;
  for (const int64_t size : {bytes(gemm.a_stride, gemm.m * gemm.k, gemm.factor_dtype),
                             bytes(gemm.b_stride, gemm.k * gemm.n, gemm.factor_dtype), y_bytes,
                             workspace_bytes, bytes(0, gemm.n, gemm.result_dtype), y_bytes}) {
    TROUPE_ASSIGN_OR_RETURN(memory.emplace_back(), AllocateOnGpu(ordinal, size));
  }
  const CublasGemm::Operands operands = {memory[0].get(), memory[1].get(), memory[2].get(), false,
                                         memory[3].get(), memory[4].get(), memory[5].get()};
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream,
                          NewCudaStream(ordinal, Device::StreamRole::kCompute));
  int fastest = 0;
  float least = INFINITY;
  for (int algorithm = 0; algorithm < plan.algorithms(); ++algorithm) {
    plan.Select(algorithm);
    TROUPE_ASSIGN_OR_RETURN(const float milliseconds, Milliseconds(plan, operands, *stream));
    if (milliseconds >= least) continue;
    least = milliseconds;
    fastest = algorithm;
  }
  return fastest;
}

}  // namespace

absl::StatusOr<std::optional<CublasTuner>> CublasTuner::FromEnvironment(int ordinal) {
  const char* path = std::getenv("TROUPE_CUBLAS_TUNING");
  if (path == nullptr || *path == '\0') return std::nullopt;
  TROUPE_RETURN_IF_ERROR(ChoiceFile().Open(path));
  cudaDeviceProp properties;
  TROUPE_RETURN_IF_ERROR(
      CudaStatus(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU"));
  CublasTuner tuner;
  tuner.ordinal_ = ordinal;
  tuner.path_ = path;
  tuner.machine_ = absl::StrCat(properties.name, ", cuBLASLt ", cublasLtGetVersion());
  return tuner;
}

absl::Status CublasTuner::Tune(const Gemm& gemm, const CublasGemm::Settings& settings,
                               CublasGemm& plan) const {
  const std::string key = absl::StrCat(
      machine_, ": ", gemm.batch, " x [", gemm.m, ", ", gemm.k, "]", gemm.transpose_a ? "'" : "",
      " [", gemm.k, ", ", gemm.n, "]", gemm.transpose_b ? "' " : " ",
      settings.tf32 && gemm.factor_dtype == DType::kF32 ? "TF32" : NameOf(gemm.factor_dtype),
      " to ", NameOf(gemm.result_dtype), ", strides ", gemm.a_stride, " ", gemm.b_stride, " ",
      gemm.y_stride, ", epilogue ", static_cast<int>(settings.epilogue), ", workspace ",
      settings.workspace_limit);
  ChoiceFile file;
  TROUPE_RETURN_IF_ERROR(file.Open(path_));
  if (const auto stored = file.choices.find(key); stored != file.choices.end()) {
    if (stored->second >= static_cast<unsigned>(plan.algorithms()))
      return Refusal(path_, " names an algorithm that the library does not offer");
    plan.Select(static_cast<int>(stored->second));
    return absl::OkStatus();
  }
  TROUPE_ASSIGN_OR_RETURN(const int fastest,
                          Fastest(ordinal_, gemm, settings.workspace_limit, plan));
  TROUPE_RETURN_IF_ERROR(file.Add(key, fastest));
  plan.Select(fastest);
  return absl::OkStatus();
}

}  // namespace troupe::cuda
