#include "launcher/version.h"

#include <features.h>

#include "absl/strings/str_cat.h"
#include "comm/mpi_transport.h"
#include "google/protobuf/stubs/common.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cuda/cuda_backend.h"

namespace troupe {
namespace {

// As in pyproject.toml.
constexpr const char* kRelease = "0.1.0";

std::string DescribeGpus() {
  const auto backend = LoadCudaBackend();
  if (!backend.ok()) return std::string(backend.status().message());
  const auto device = (*backend)->NewDevice(0);
  return device.ok() ? (*device)->description() : std::string(device.status().message());
}

}  // namespace

std::string DescribeVersion() {
  return absl::StrCat("troupe ", kRelease, "\nbuilt with: GCC ", __VERSION__, ", glibc ", __GLIBC__,
                      ".", __GLIBC_MINOR__, ", Protobuf ",
                      google::protobuf::internal::VersionString(GOOGLE_PROTOBUF_VERSION), ", ",
                      CpuLibraryVersion(), "\nMPI: ", MpiVersion(), "\nGPU: ", DescribeGpus(),
                      "\n");
}

}  // namespace troupe
