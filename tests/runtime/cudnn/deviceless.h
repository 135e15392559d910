// Lets the real cuDNN plan for an H100 that is not there. Its heuristics, its run-time compiler and
// its workspace sizes need only a description of the GPU. The linker sends Troupe's calls through
// deviceless.cc (see BUILD), which gives cuDNN that description wherever Troupe gives a handle, and
// notes down each execution instead of making it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace troupe {

struct DevicelessCudnn {
  struct Execution {
    bool on_tensor_cores = false;
    int64_t workspace_bytes = 0;  // That the engine asks for, without what the frontend adds.
  };

  // cuDNN's interface leaves no way to pass this along, so there is one.
  static DevicelessCudnn& Get();

  std::vector<Execution> executions;
  // The version that the frontend is told of, which decides the workarounds that it applies.
  std::optional<size_t> claimed_version;
};

}  // namespace troupe
