#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "runtime/cuda/cuda_backend.h"
#include "tests/emulator/settings.h"

// The emulator is compiled against NVIDIA's headers.
#define SKIP_WITHOUT_EMULATOR() \
  if (!TROUPE_EMULATOR_BUILT) GTEST_SKIP() << "the emulated GPU needs the CUDA toolkit's headers"

namespace troupe {

// Four emulated GPUs for a test, with these settings for as long as this lives.
class EmulatedGpus {
 public:
  explicit EmulatedGpus(const emulator::Settings& settings = {});
  EmulatedGpus(const EmulatedGpus&) = delete;
  EmulatedGpus& operator=(const EmulatedGpus&) = delete;
  ~EmulatedGpus() { control_->Configure(previous_); }

  const std::shared_ptr<CudaBackend>& backend() const { return backend_; }
  // Since this was made.
  int64_t Count(int64_t emulator::Counts::* counter) const {
    return control_->counts().*counter - first_counts_.*counter;
  }

  // For TROUPE_CUDA_PLUGIN, to give a subprocess the same.
  static std::string PluginPath();
  // Of the plug-in that LoadCudaBackend has loaded. Null unless that is the emulated one.
  static emulator::Control* ControlOfLoadedPlugin();

 private:
  emulator::Control* control_;
  emulator::Settings previous_;
  emulator::Counts first_counts_;
  std::shared_ptr<CudaBackend> backend_;
};

}  // namespace troupe
