// What can be checked on a machine with no GPU.
#include "runtime/cuda/plugin.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "runtime/cuda/cuda_backend.h"

namespace troupe {
namespace {

using testing::HasSubstr;

TEST(PluginTest, OpensWithEverySymbolResolvedIfItWasBuilt) {
  const absl::Status status = OpenCudaPlugin().status();
  if (TROUPE_CUDA_BUILT) {
    EXPECT_EQ(status, absl::OkStatus());
  } else {
    EXPECT_EQ(status.code(), absl::StatusCode::kFailedPrecondition);
    EXPECT_THAT(status.message(), HasSubstr("nvcc"));
  }
}

TEST(PluginTest, SaysWhyThereIsNoGpu) {
  const absl::Status status = LoadCudaBackend().status();
  if (!absl::IsNotFound(status)) GTEST_SKIP() << "this machine has a GPU";
  EXPECT_THAT(status.message(), HasSubstr("NVIDIA driver"));
  if (!TROUPE_CUDA_BUILT) return;

  // The plug-in's own start fails as cleanly.
  absl::StatusOr<std::unique_ptr<CudaBackend>> backend;
  OpenCudaPlugin().value()(&backend);
  EXPECT_EQ(backend.status().code(), absl::StatusCode::kFailedPrecondition);
  EXPECT_THAT(backend.status().message(), HasSubstr("CUDA cannot start"));
}

}  // namespace
}  // namespace troupe
