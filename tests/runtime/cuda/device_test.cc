#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <limits>
#include <thread>

#include "base/host_stream.h"
#include "job/kinds/elementwise.h"
#include "tests/runtime/cuda/gpu_test.h"

namespace troupe {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class CudaDeviceTest : public GpuTest {
 protected:
  std::unique_ptr<Stream> NewStream(Device::StreamRole role = Device::StreamRole::kCompute) {
    return device_->NewStream(role).value();
  }
};

TEST_F(CudaDeviceTest, IdentifiesEachGpu) {
  EXPECT_EQ(device_->kind(), DeviceKind::kCuda);
  const std::string first = backend_->DeviceIdentity(0).value();
  for (int other = 1; other < backend_->device_count(); ++other) {
    EXPECT_NE(backend_->DeviceIdentity(other).value(), first);
  }
  EXPECT_FALSE(backend_->NewDevice(backend_->device_count()).ok());
}

TEST_F(CudaDeviceTest, NamesTheLibrariesThatItLoaded) {
  EXPECT_THAT(device_->description(),
              testing::ContainsRegex("; CUDA 1[0-9.]+, driver [0-9.]+, cuBLASLt 1[0-9.]+, "
                                     "cuDNN 9[0-9.]+, NCCL 2[0-9.]+$"));
}

TEST_F(CudaDeviceTest, GivesZeroedMemory) {
  const auto stream = NewStream();
  Upload(*device_, *stream, std::vector<int>(1000, -1)).reset();
  EXPECT_THAT(Download<int>(*stream, device_->Allocate(1000 * sizeof(int)).value(), 1000), Each(0));
  const Buffer pinned = device_->AllocateHost(1000).value();
  EXPECT_EQ(std::count(pinned.get(), pinned.get() + 1000, std::byte{0}), 1000);
}

TEST_F(CudaDeviceTest, SurvivesRunningOutOfMemory) {
  EXPECT_EQ(device_->Allocate(int64_t{1} << 50).status().code(),
            absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(device_->Allocate(1).status(), absl::OkStatus());
}

TEST_F(CudaDeviceTest, AnEventOrdersTwoStreams) {
  constexpr int kCount = 1 << 18;
  constexpr int kRounds = 20;
  Emulate({.streams = emulator::Settings::Order::kReverse});
  const auto producer = NewStream();
  const auto consumer = NewStream(Device::StreamRole::kTransfer);
  const Buffer ones = Upload(*device_, *producer, std::vector<int32_t>(kCount, 1));
  const Buffer total = device_->Allocate(kCount * sizeof(int32_t)).value();
  const auto done = producer->NewEvent().value();
  const std::array<const void*, 2> terms = {ones.get(), total.get()};
  for (int round = 0; round < kRounds; ++round) {
    ASSERT_EQ(producer->Sum(total.get(), terms, kCount, DType::kI32), absl::OkStatus());
  }
  ASSERT_EQ(producer->Record(*done), absl::OkStatus());
  ASSERT_EQ(consumer->Wait(*done), absl::OkStatus());
  EXPECT_THAT(Download<int32_t>(*consumer, total, kCount), Each(kRounds));
}

TEST_F(CudaDeviceTest, EventsCrossBetweenTheHostAndTheGpu) {
  HostStream host;
  const auto stream = NewStream();
  EXPECT_EQ(stream->Wait(*host.NewEvent().value()), absl::OkStatus());
  const auto copied = stream->NewEvent().value();
  EXPECT_EQ(host.Wait(*copied), absl::OkStatus());  // Never recorded.

  const Buffer values = Upload(*device_, *stream, std::vector<uint8_t>{7});
  const Buffer pinned = device_->AllocateHost(1).value();
  ASSERT_EQ(stream->Copy(pinned.get(), values.get(), 1), absl::OkStatus());
  ASSERT_EQ(stream->Record(*copied), absl::OkStatus());
  std::thread([&] { EXPECT_EQ(host.Wait(*copied), absl::OkStatus()); }).join();
  EXPECT_EQ(*pinned, std::byte{7});
}

TEST_F(CudaDeviceTest, SumsInOrderIntoAnyTerm) {
  const auto stream = NewStream();
  const Buffer a = Upload<float>(*device_, *stream, {1e8, 1});
  const Buffer b = Upload<float>(*device_, *stream, {-1e8, 2});
  const Buffer c = Upload<float>(*device_, *stream, {1, 3});
  const std::array<const void*, 3> terms = {a.get(), b.get(), c.get()};
  ASSERT_EQ(stream->Sum(c.get(), terms, 2, DType::kF32), absl::OkStatus());
  EXPECT_THAT(Download<float>(*stream, c, 2), ElementsAre(1, 6));
}

TEST_F(CudaDeviceTest, RoundsABF16SumOnceAsTheHostDoes) {
  // 256 + 1 + 1 would stay 256 if each partial sum were rounded.
  std::vector<uint16_t> values = {0x4380, 0x3F80, 0x3F80};
  constexpr uint16_t kSum = 0x4381;
  const auto stream = NewStream();
  const Buffer large = Upload<uint16_t>(*device_, *stream, {values[0]});
  const Buffer one = Upload<uint16_t>(*device_, *stream, {values[1]});
  std::array<const void*, 3> terms = {large.get(), one.get(), one.get()};
  ASSERT_EQ(stream->Sum(large.get(), terms, 1, DType::kBF16), absl::OkStatus());
  EXPECT_THAT(Download<uint16_t>(*stream, large, 1), ElementsAre(kSum));
  terms = {values.data(), &values[1], &values[2]};
  ASSERT_EQ(HostStream().Sum(values.data(), terms, 1, DType::kBF16), absl::OkStatus());
  EXPECT_EQ(values[0], kSum);
}

TEST_F(CudaDeviceTest, IntegerSumsWrap) {
  const auto stream = NewStream();
  const Buffer a = Upload<int64_t>(*device_, *stream, {std::numeric_limits<int64_t>::max()});
  const std::array<const void*, 2> terms = {a.get(), a.get()};
  ASSERT_EQ(stream->Sum(a.get(), terms, 1, DType::kI64), absl::OkStatus());
  EXPECT_THAT(Download<int64_t>(*stream, a, 1), ElementsAre(-2));
}

TEST_F(CudaDeviceTest, RunsAKernelOnAThreadThatDidNotPrepareIt) {
  const auto last = backend_->NewDevice(backend_->device_count() - 1).value();
  const auto kernel =
      last->NewKernel(
              {ops::kConstant({{DType::kF32, {3}}, 2.5}), {}, {{DType::kF32, {3}, {0}, {3}}}})
          .value();
  const auto stream = last->NewStream(Device::StreamRole::kCompute).value();
  const Buffer y = last->Allocate(3 * sizeof(float)).value();
  std::thread([&] {
    const std::array<void*, 1> outputs = {y.get()};
    EXPECT_EQ(stream->Bind(), absl::OkStatus());
    EXPECT_EQ(kernel->Run({.outputs = outputs, .stream = stream.get()}), absl::OkStatus());
  }).join();
  EXPECT_THAT(Download<float>(*stream, y, 3), Each(2.5));
}

TEST_F(CudaDeviceTest, RefusesAnUnknownKindByName) {
  EXPECT_THAT(device_->NewKernel({ops::Kind<ops::Plain>("juggle")}).status().message(),
              HasSubstr("CUDA kernel for 'juggle'"));
}

}  // namespace
}  // namespace troupe
