#include "tests/emulator/emulated_gpus.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <stdexcept>
#include <utility>

#include "runtime/cuda/plugin.h"

namespace troupe {
namespace {

template <typename Function>
Function* Find(void* library, const char* name) {
  return library == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(library, name));
}

emulator::Control* ControlOf(void* plugin) {
  const auto control =
      Find<decltype(emulator::TroupeEmulatorControl)>(plugin, "TroupeEmulatorControl");
  return control == nullptr ? nullptr : control();
}

}  // namespace

EmulatedGpus::EmulatedGpus(const emulator::Settings& settings) {
  void* plugin = dlopen(PluginPath().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (plugin == nullptr) throw std::runtime_error(dlerror());
  control_ = ControlOf(plugin);
  previous_ = control_->settings();
  first_counts_ = control_->counts();
  control_->Configure(settings);
  absl::StatusOr<std::unique_ptr<CudaBackend>> backend;
  Find<decltype(TroupeNewCudaBackend)>(plugin, "TroupeNewCudaBackend")(&backend);
  backend_ = std::move(backend).value();
}

std::string EmulatedGpus::PluginPath() {
  if (const char* chosen = ChosenCudaPlugin()) return chosen;
  // A test starts in its runfiles.
  return std::filesystem::path(testing::UnitTest::GetInstance()->original_working_dir()) /
         "tests/emulator/libtroupe_emulated_cuda.so";
}

emulator::Control* EmulatedGpus::ControlOfLoadedPlugin() {
  const char* chosen = ChosenCudaPlugin();
  return chosen == nullptr ? nullptr : ControlOf(dlopen(chosen, RTLD_NOW | RTLD_NOLOAD));
}

}  // namespace troupe
