#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <utility>
#include <vector>

#include "runtime/cuda/cuda_backend.h"
#include "tests/emulator/emulated_gpus.h"

namespace troupe {

// Gives a test GPU 0, real or emulated, or skips it on a machine that has none.
class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    auto backend = LoadCudaBackend();
    if (absl::IsNotFound(backend.status())) GTEST_SKIP() << backend.status().message();
    ASSERT_EQ(backend.status(), absl::OkStatus());
    backend_ = *std::move(backend);
    device_ = backend_->NewDevice(0).value();
    emulator_ = EmulatedGpus::ControlOfLoadedPlugin();
  }
  void TearDown() override { Emulate({}); }

  // Does nothing on a real GPU.
  void Emulate(const emulator::Settings& settings) const {
    if (emulator_ != nullptr) emulator_->Configure(settings);
  }

  std::unique_ptr<CudaBackend> backend_;
  std::unique_ptr<Device> device_;
  emulator::Control* emulator_ = nullptr;
};

template <typename T>
Buffer Upload(Device& device, Stream& stream, const std::vector<T>& values) {
  Buffer buffer = device.Allocate(values.size() * sizeof(T)).value();
  EXPECT_EQ(stream.Copy(buffer.get(), values.data(), values.size() * sizeof(T)), absl::OkStatus());
  EXPECT_EQ(stream.Synchronize(), absl::OkStatus());
  return buffer;
}

template <typename T>
std::vector<T> Download(Stream& stream, const Buffer& buffer, int64_t count) {
  std::vector<T> values(count);
  EXPECT_EQ(stream.Copy(values.data(), buffer.get(), count * sizeof(T)), absl::OkStatus());
  EXPECT_EQ(stream.Synchronize(), absl::OkStatus());
  return values;
}

}  // namespace troupe
