#include "runtime/cuda/plugin.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <system_error>

namespace troupe {
namespace {

// A distribution has it in lib/, beside the API's library; Bazel's output tree mirrors the sources
// under bin/.
absl::StatusOr<std::filesystem::path> FindPlugin() {
  if (const char* chosen = ChosenCudaPlugin()) return chosen;
  std::error_code error;
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", error);
  std::filesystem::path bin = program.parent_path();
  while (bin.has_relative_path() && bin.filename() != "bin") bin = bin.parent_path();
  Dl_info self{};
  const bool known = dladdr(reinterpret_cast<void*>(&OpenCudaPlugin), &self) != 0;
  const std::filesystem::path library = known ? self.dli_fname : "";
  for (const auto& folder : {program.parent_path().parent_path() / "lib", bin / "runtime/cuda",
                             library.filename() == "libtroupe.so" ? library.parent_path() : ""}) {
    const std::filesystem::path path = folder / "libtroupe_cuda.so";
    if (path.is_absolute() && std::filesystem::exists(path, error)) return path;
  }
  return absl::FailedPreconditionError(
      absl::StrCat("libtroupe_cuda.so is not installed with ", program.string(),
                   "; build Troupe where nvcc, cuBLASLt, cuDNN and NCCL are present"));
}

}  // namespace

const char* ChosenCudaPlugin() {
  const char* path = std::getenv("TROUPE_CUDA_PLUGIN");
  return path == nullptr || *path == '\0' ? nullptr : path;
}

absl::StatusOr<decltype(&TroupeNewCudaBackend)> OpenCudaPlugin() {
  TROUPE_ASSIGN_OR_RETURN(const std::filesystem::path path, FindPlugin());
  void* plugin = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = plugin == nullptr ? nullptr : dlsym(plugin, "TroupeNewCudaBackend");
  if (entry == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot load ", path.string(), ": ", dlerror(),
        "; if a library of CUDA, cuDNN or NCCL is missing, add it to LD_LIBRARY_PATH"));
  }
  return reinterpret_cast<decltype(&TroupeNewCudaBackend)>(entry);
}

}  // namespace troupe
