#include "runtime/cpu/cpu_device.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <set>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gtest/gtest-spi.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "job/kinds/cpu_workspace.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/indexing.h"
#include "job/kinds/layers.h"
#include "job/kinds/products.h"
#include "job/ops/registry.h"
#include "tests/runtime/kernels/case_list.h"
#include "tests/runtime/kernels/cases.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe {
namespace {

void CheckAllKernels(int threads) {
  const std::unique_ptr<Device> device = NewCpuDevice(threads).value();
  for (const KernelCase& test : KernelCases()) CheckKernel(*device, test);
}

TEST(CpuKernels, MatchTheReferenceOnThreeThreads) { CheckAllKernels(3); }

void WithEachInstructionSet(int64_t among, const std::function<void()>& check) {
  const int64_t supported = hwy::SupportedTargets() & among;
  int checked = 0;
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_STATIC_TARGET}) {
    if ((supported & target) == 0) continue;
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
    ++checked;
  }
  hwy::SetSupportedTargetsForTest(0);
  EXPECT_GT(checked, 0);
}

TEST(CpuKernels, MatchTheReferenceWithEachInstructionSet) {
  WithEachInstructionSet(~0, [] { CheckAllKernels(1); });
}

// The float32 cases of attention and convolutions, as a BF16 job has them.
std::vector<KernelCase> CasesThatMayRound() {
  std::vector<KernelCase> cases = KernelCases();
  std::erase_if(cases, [](const KernelCase& test) {
    // These get the log-sum-exp of exact scores, which rounded ones must stay near.
    const auto is_large = [](double value) { return std::abs(value) > 4; };
    if (test.op.Is(ops::kAttentionBackward) && std::ranges::any_of(test.inputs[1].values, is_large))
      return true;
    return test.op.Is(ops::kMatmul, ops::kContract) || DefinitionOf(test.op).math_mode == nullptr ||
           test.inputs[0].dtype != DType::kF32;
  });
  for (KernelCase& test : cases) DefinitionOf(test.op).math_mode(test.op).bf16 = true;
  return cases;
}

TEST(CpuKernels, RoundTheirFactorsToBF16OnlyWhereTheDeviceMultipliesThose) {
  const std::vector<KernelCase> cases = CasesThatMayRound();
  const std::unique_ptr<Device> exact = NewCpuDevice(1, false).value();
  for (const KernelCase& test : cases) CheckKernel(*exact, test);

  WithEachInstructionSet(__builtin_cpu_supports("avx512bf16") ? ~0 : ~HWY_AVX3, [&] {
    const std::unique_ptr<Device> device = NewCpuDevice(2, true).value();
    std::set<std::string_view> rounded;
    for (KernelCase test : cases) {
      if (!rounded.contains(test.op.name())) {
        testing::TestPartResultArray failures;
        const testing::ScopedFakeTestPartResultReporter reporter(&failures);
        CheckKernel(*device, test);
        if (failures.size() > 0) rounded.insert(test.op.name());
      }
      test.slack = 0.02;
      CheckKernel(*device, test);
    }
    EXPECT_EQ(rounded.size(), 5);
  });
}

// Hands out kernels that another thread prepared, as a rank's set-up does for its stream threads.
class PreparedElsewhere final : public Device {
 public:
  explicit PreparedElsewhere(int threads) : device_(NewCpuDevice(threads).value()) {}

  DeviceKind kind() const override { return device_->kind(); }
  std::string description() const override { return device_->description(); }
  int64_t workspace_bytes() const override { return device_->workspace_bytes(); }
  absl::StatusOr<int64_t> AvailableBytes() const override { return device_->AvailableBytes(); }
  absl::StatusOr<Buffer> Allocate(int64_t bytes) override { return device_->Allocate(bytes); }
  absl::StatusOr<Buffer> AllocateHost(int64_t bytes) override { return Allocate(bytes); }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(StreamRole role) override {
    return device_->NewStream(role);
  }
  KernelOrError NewKernel(const KernelSpec& spec) override {
    KernelOrError kernel;
    std::thread([&] { kernel = device_->NewKernel(spec); }).join();
    return kernel;
  }

 private:
  std::unique_ptr<Device> device_;
};

TEST(CpuDevice, RanksInOneProcessMultiplySideBySide) {
  std::vector<KernelCase> cases = KernelCases();
  std::erase_if(cases, [](const KernelCase& test) { return !test.op.Is(ops::kMatmul); });
  ASSERT_FALSE(cases.empty());
  std::vector<std::jthread> ranks;
  for (const int threads : {1, 1, 3}) {
    ranks.emplace_back([&cases, threads] {
      PreparedElsewhere device(threads);
      for (const KernelCase& test : cases) CheckKernel(device, test);
    });
  }
}

// These take several blocks along each axis.
TEST(CpuKernels, MultiplyLargeMatrices) {
  const auto pattern = [](const Shape& shape) {
    std::vector<double> values(ElementCount(shape));
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i * i % 251) - 125;
    return Tensor(shape, std::move(values));
  };
  CheckKernel(*NewCpuDevice(3).value(), {ops::kMatmul({.transpose_a = true}),
                                         {pattern({401, 409}), pattern({401, 419})},
                                         {Output({409, 419})}});
  CheckKernel(
      *NewCpuDevice(1).value(),
      {ops::kMatmul({}), {pattern({2, 409, 401}), pattern({401, 419})}, {Output({409, 419})}});
}

// Ragged edges, both orders of each factor, few rows, and a sum that is long beside its result.
TEST(CpuKernels, MultiplyInEveryShapeOfBlocks) {
  const std::unique_ptr<Device> device = NewCpuDevice(3).value();
  CaseList cases;
  for (const auto [m, k, n] :
       {std::array{61, 263, 271}, {13, 2003, 17}, {3, 301, 333}, {111, 5, 35}}) {
    for (const int order : {0, 1, 2, 3}) {
      const ops::Matmul matmul = {.transpose_a = order >= 2, .transpose_b = order % 2 == 1};
      CheckKernel(*device, {ops::kMatmul(matmul),
                            {cases.Floats(matmul.transpose_a ? Shape{k, m} : Shape{m, k}),
                             cases.Floats(matmul.transpose_b ? Shape{n, k} : Shape{k, n})},
                            {Output({m, n})}});
    }
  }
}

// These unfold in several blocks of pixels, and of the weight's row.
TEST(CpuKernels, ConvolveInBlocks) {
  CaseList list;
  AddConvolution(list, {2, 3, 425, 425}, {2, 3, 3, 3}, {{2, 3}, {1, 1}});
  AddConvolution(list, {2, 151, 4, 3}, {19, 151, 3, 3}, {.padding = {1, 1}});
  const std::vector<KernelCase> cases = list.Take();
  const std::unique_ptr<Device> device = NewCpuDevice(2).value();
  for (const KernelCase& test : cases) CheckKernel(*device, test);
  for (const KernelCase& test : ChannelsLastCases(cases)) CheckKernel(*device, test);
}

TEST(CpuKernels, ConvolveByWinogradsMethodInTheWorkspaceThatTheyHave) {
  const std::unique_ptr<Device> device = NewCpuDevice(2).value();
  for (const Shape& padding : {Shape{1, 1}, {0, 2}}) {
    CaseList list;
    AddConvolution(list, {2, 37, 9, 8}, {35, 37, 3, 3}, {.padding = padding});
    for (KernelCase& test : ChannelsLastCases(list.Take())) {
      const WinogradWorkspace wanted =
          WinogradWorkspaceOf(test.op.As<ops::Convolution>(), 2, 37, 35);
      ASSERT_EQ(wanted.tiles, 40);
      for (const int64_t missing_tiles : {0, 23, 39}) {
        test.workspace_bytes =
            device->workspace_bytes() + wanted.bytes() - missing_tiles * wanted.tile_bytes;
        CheckKernel(*device, test);
      }
    }
  }
}

TEST(CpuKernels, UpdateInPlace) {
  const KernelCase test = {ops::kDynamicUpdate({.axis = 1}),
                           {Output({2, 3}), Output({2, 1}), Output({}, DType::kI64)},
                           {Output({2, 3})}};
  std::vector<float> cache = {1, 2, 3, 4, 5, 6};
  std::vector<float> part = {7, 8};
  int64_t start = 1;
  const std::vector<void*> pointers = {cache.data(), part.data(), &start};
  const auto kernel = NewCpuDevice(1).value()->NewKernel(test.Spec()).value();
  ASSERT_TRUE(kernel->Run({.inputs = pointers, .outputs = std::span(pointers).first(1)}).ok());
  EXPECT_EQ(cache, (std::vector<float>{1, 7, 3, 4, 8, 6}));
}

TEST(CpuKernels, MultiplyBF16MatricesOfSeveralTiles) {
  const std::unique_ptr<Device> device = NewCpuDevice(3).value();
  CaseList cases;
  for (const bool transposed : {false, true}) {
    const auto matrix = [&](int64_t rows, int64_t columns) {
      return cases.Floats(transposed ? Shape{columns, rows} : Shape{rows, columns});
    };
    for (const auto [m, k, n] : {std::array{403, 9, 411}, {5, 811, 7}}) {
      const KernelCase test = {ops::kMatmul({.transpose_a = transposed, .transpose_b = transposed}),
                               {matrix(m, k), matrix(k, n)},
                               {Output({m, n})}};
      CheckKernel(
          *device,
          WithBF16(test, {{0, 1}, transposed ? std::vector<size_t>() : std::vector<size_t>{0}}));
    }
  }
}

// The counters are kept current only for the kernels that say they read them.
TEST(Kernels, SayWhetherTheyDependOnTheFiring) {
  int independent = 0;
  for (KernelCase test : KernelCases()) {
    const auto is_large = [](const TestTensor& input) { return input.values.size() > 1000; };
    if (ReadsStep(test.op) || std::ranges::any_of(test.inputs, is_large)) continue;
    test.step = test.micro_batch = 0;
    const std::vector<double> first = RunReference(test).outputs[0].values;
    test.step = test.micro_batch = 1;
    const std::vector<double> later = RunReference(test).outputs[0].values;
    const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    EXPECT_TRUE(std::ranges::equal(first, later, same)) << test.Name();
    ++independent;
  }
  EXPECT_GT(independent, 500);
}

TEST(CpuDevice, RefusesByName) {
  const std::unique_ptr<Device> device = NewCpuDevice(1).value();
  const auto refusal = [&](const KernelCase& test) {
    return std::string(device->NewKernel(test.Spec()).status().message());
  };
  EXPECT_EQ(refusal({ops::Kind<ops::Plain>("frobnicate")}),
            "there is no CPU kernel for 'frobnicate'");
  EXPECT_EQ(refusal({ops::kExp, {Output({2}, DType::kI32)}, {Output({2})}}),
            "there is no CPU kernel for 'exp' with I32 as input 0");
  const TestTensor wide = Output({1, 1, 1, 10'000});
  EXPECT_EQ(refusal({ops::kAttention({}), {wide, wide, wide}, {wide, Output({1, 1, 1})}}),
            "attention: on a CPU the widths of q and v may add up to at most 16384");
  EXPECT_EQ(NewCpuDevice(0).status().message(), "a CPU device needs at least 1 thread, not 0");
}

TEST(CpuDevice, AllocatesAlignedZeros) {
  const std::unique_ptr<Device> device = NewCpuDevice(2).value();
  EXPECT_EQ(device->description(), "CPU, 2 threads");
  EXPECT_GT(device->AvailableBytes().value(), 0);
  for (const int64_t bytes : {0, 1, 3'000'001}) {
    const Buffer buffer = device->Allocate(bytes).value();
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % kBufferAlignment, 0);
    EXPECT_EQ(std::count(buffer.get(), buffer.get() + bytes, std::byte{0}), bytes);
  }
  EXPECT_TRUE(absl::IsResourceExhausted(device->Allocate(int64_t{1} << 60).status()));
}

}  // namespace
}  // namespace troupe
