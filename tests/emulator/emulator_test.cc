// That the emulator catches what it is there to catch. Each test has a planted bug.
#include <cublasLt.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "tests/emulator/device_code.h"
#include "tests/emulator/machine.h"

namespace troupe::emulator {
namespace {

using testing::Each;
using testing::Not;
using enum Settings::Order;

constexpr int kThreads = 64;
constexpr int kTurns = 4;

// In each turn, every thread reads what the thread 32 places before it has written.
template <bool kWaitsForWriters, bool kWaitsForReaders>
__global__ void PassOn(int* right) {
  __shared__ int values[kThreads];
  for (int turn = static_cast<int>(blockIdx.x); turn < kTurns;
       turn += static_cast<int>(gridDim.x)) {
    values[threadIdx.x] = turn + 1;
    if (kWaitsForWriters) __syncthreads();
    right[turn * kThreads + threadIdx.x] = values[threadIdx.x % 32] == turn + 1;
    if (kWaitsForReaders) __syncthreads();
  }
}

__global__ void Diverge(int* /*unused*/) {
  if (threadIdx.x < 40) __syncthreads();
}

__global__ void WriteFarther(int* values) { values[kTurns * kThreads] = 1; }

class EmulatorTest : public testing::Test {
 protected:
  static constexpr size_t kBytes = sizeof(int) * kTurns * kThreads;

  EmulatorTest() {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    Machine::Get().Configure({});
    cudaSetDevice(0);
    cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, 0);
    cudaStreamCreateWithPriority(&other_, cudaStreamNonBlocking, 0);
    cudaMalloc(&memory_, kBytes);
  }
  void TearDown() override {
    cudaFree(memory_);
    cudaStreamDestroy(stream_);
    cudaStreamDestroy(other_);
  }

  std::vector<int> Download(cudaStream_t stream) const {
    std::vector<int> values(kBytes / sizeof(int));
    cudaMemcpyAsync(values.data(), memory_, kBytes, cudaMemcpyDefault, stream);
    cudaStreamSynchronize(stream);
    return values;
  }

  std::vector<int> Run(void (*kernel)(int*), const Settings& settings = {}) {
    Machine::Get().Configure(settings);
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, kernel);
    std::array<void*, 1> arguments = {&memory_};
    cudaLaunchKernel(reinterpret_cast<const void*>(kernel), kTurns, kThreads, arguments.data(), 0,
                     stream_);
    return Download(stream_);
  }

  // A product of 4 x 4 matrices, by an algorithm that was promised 16 bytes of alignment and 256 of
  // workspace.
  void Multiply(size_t offset, size_t workspace_bytes) const {
    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDesc_t product = nullptr;
    cublasLtMatrixLayout_t layout = nullptr;
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatrixLayoutCreate(&layout, CUDA_R_32F, 4, 4, 4);
    cublasLtMatmulPreferenceInit(&preference);
    const uint32_t alignment = 16;
    const uint64_t promised = 256;
    cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                                         &alignment, sizeof(alignment));
    cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                         &promised, sizeof(promised));
    cublasLtMatmulHeuristicResult_t choice;
    int found = 0;
    cublasLtMatmulAlgoGetHeuristic(handle, product, layout, layout, layout, layout, &preference, 1,
                                   &choice, &found);
    auto* bytes = static_cast<std::byte*>(memory_);
    const float one = 1;
    cublasLtMatmul(handle, product, &one, bytes + offset, layout, bytes, layout, &one, bytes + 256,
                   layout, bytes + 256, layout, &choice.algo, bytes + 512, workspace_bytes,
                   stream_);
    cudaStreamSynchronize(stream_);
    cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulDescDestroy(product);
    cublasLtDestroy(handle);
  }

  cudaStream_t stream_ = nullptr;
  cudaStream_t other_ = nullptr;
  void* memory_ = nullptr;
};

TEST_F(EmulatorTest, ASoundKernelIsRightInEveryOrder) {
  for (const Settings::Order order : {kForward, kReverse, kShuffled}) {
    EXPECT_THAT(Run(PassOn<true, true>, {.threads = order, .most_blocks = 3}), Each(1));
  }
}

TEST_F(EmulatorTest, ReversedThreadsShowAReadBeforeItsWrite) {
  EXPECT_THAT(Run(PassOn<false, true>, {.threads = kForward}), Each(1));
  EXPECT_THAT(Run(PassOn<false, true>, {.threads = kReverse}), Not(Each(1)));
}

TEST_F(EmulatorTest, ASmallGridShowsAWriteBeforeTheLastTurnsRead) {
  EXPECT_THAT(Run(PassOn<true, false>, {.threads = kForward}), Each(1));
  EXPECT_THAT(Run(PassOn<true, false>, {.threads = kForward, .most_blocks = 3}), Not(Each(1)));
}

TEST_F(EmulatorTest, TheNewestStreamFirstShowsAMissingWait) {
  Machine::Get().Configure({.streams = kReverse});
  cudaEvent_t cleared = nullptr;
  cudaEventCreate(&cleared);
  // The clearing also waits for this, so that however slow the host is, it cannot start too soon.
  std::atomic<bool> may_clear = false;
  Machine::Get().Enqueue(stream_, [&] { return may_clear.load(); });
  cudaMemsetAsync(memory_, 0, kBytes, stream_);
  cudaEventRecord(cleared, stream_);
  EXPECT_THAT(Download(other_), Each(-1));
  may_clear = true;
  cudaStreamWaitEvent(other_, cleared, 0);
  EXPECT_THAT(Download(other_), Each(0));
  cudaEventDestroy(cleared);
}

TEST_F(EmulatorTest, RefusesWhatACaptureCannotHold) {
  cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed);
  const int pageable = 0;
  EXPECT_DEATH(cudaMemcpyAsync(memory_, &pageable, sizeof(pageable), cudaMemcpyDefault, stream_),
               "a copy of pageable memory while the stream captures");
  EXPECT_DEATH(cudaStreamSynchronize(stream_), "the host waits while the stream captures");
}

TEST_F(EmulatorTest, RefusesTouchesFromTheHostAndFromAnotherGpu) {
  if (!Machine::Get().memory().is_protected()) GTEST_SKIP() << "needs memory protection keys";
  EXPECT_DEATH(std::ignore = +*static_cast<volatile int*>(memory_), "touched a GPU's memory");
  const auto on_another_gpu = [&] {
    cudaSetDevice(1);
    cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, 0);
    Run(PassOn<true, true>);
  };
  EXPECT_DEATH(on_another_gpu(), "touched a GPU's memory");
}

TEST_F(EmulatorTest, RefusesFaultyKernels) {
  EXPECT_DEATH(Run(Diverge), "threads diverge: thread 32 waits at .*emulator_test.cc");
  EXPECT_DEATH(Run(WriteFarther), "");
  EXPECT_DEATH(cudaLaunchKernel(memory_, 1, kThreads, nullptr, 0, stream_), "before it is loaded");
}

TEST_F(EmulatorTest, HoldsALibrarysCallerToItsPromises) {
  Multiply(16, 256);
  EXPECT_DEATH(Multiply(4, 256), "A is not aligned to 16 bytes");
  EXPECT_DEATH(Multiply(16, 128), "too little workspace");
  EXPECT_DEATH(Multiply(16, 1024), "past the end of its allocation");
}

TEST(SettingsTest, ReadsKnownNamesAndRefusesOthers) {
  const Settings settings = ParseSettings("threads=reverse,most_blocks=3,no_attention=1").value();
  EXPECT_EQ(settings.threads, kReverse);
  EXPECT_EQ(settings.most_blocks, 3);
  EXPECT_TRUE(settings.no_attention);
  for (const char* text : {"threads=backwards", "blocks=3", "most_blocks=0"}) {
    EXPECT_FALSE(ParseSettings(text).ok()) << text;
  }
}

}  // namespace
}  // namespace troupe::emulator
