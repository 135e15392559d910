// How Troupe uses cuBLASLt and cuDNN: workspace, slices, caches and fallbacks. The emulated
// libraries can be told what to lack, and count what they are asked for.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "job/kinds/images.h"
#include "job/kinds/layers.h"
#include "job/kinds/products.h"
#include "tests/runtime/cuda/gpu_test.h"
#include "tests/runtime/kernels/case_list.h"
#include "tests/runtime/kernels/cases.h"

namespace troupe {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class CudaLibraryTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!IsSkipped() && emulator_ == nullptr) GTEST_SKIP() << "needs the emulated libraries";
  }

  // Five samples of three groups of two heads. Each group's backward pass needs 16.5 KiB.
  KernelCase AttentionBackward(double dropout = 0) {
    const ops::Attention attributes = {
        .causal = true, .scale = 0.3, .dropout = dropout, .random = {.key = 1}};
    const Shape q = {5, 6, 48, 8};
    const Shape k = {5, 3, 48, 8};
    return AttentionInBF16(cases_.Add(ops::kAttentionBackward(attributes),
                                      {cases_.Floats(q), cases_.Floats(q), cases_.Floats(k),
                                       cases_.Floats(k), Output(q), Output({5, 6, 48})},
                                      {Output(q), Output(k), Output(k)}));
  }

  // Seven samples. Tensor cores need 4 KiB of workspace for each, and 1 KiB for the weight.
  std::vector<KernelCase> Convolutions() {
    CaseList list;
    AddConvolution(list, {7, 4, 8, 8}, {12, 4, 1, 1}, {});
    std::vector<KernelCase> cases = list.Take();
    for (KernelCase& test : cases) test.op.Edit<ops::Convolution>().mode.tf32 = true;
    return cases;
  }

  KernelCase ProductWithBias() {
    return cases_.Add(ops::kMatmul({.bias = {2}}),
                      {cases_.Floats({4, 8}), cases_.Floats({8, 12}), cases_.Floats({12})},
                      {Output({4, 12})});
  }

  // Prepares the kernel, and gives the fallbacks that this took.
  std::vector<std::string> FallbacksOf(const KernelCase& test) {
    EXPECT_EQ(device_->NewKernel(test.Spec()).status(), absl::OkStatus());
    return device_->TakeFallbacks();
  }

  // Checks the results, and gives the number of library calls in one aligned run.
  int64_t CallsOf(const KernelCase& test) {
    std::vector<int64_t> counts;
    CheckKernel(*device_, test,
                [&](KernelRun) { counts.push_back(emulator_->counts().library_calls); });
    return counts.at(1) - counts.at(0);
  }

  CaseList cases_;
};

TEST_F(CudaLibraryTest, SlicesAttentionOnlyAsFarAsItsWorkspaceNeeds) {
  constexpr int64_t kOverhead = 1 << 20;  // That the plan's estimate allows.
  constexpr int64_t kGroup = 2 * (2 * 128 * 128 + 4 * 128 + 4 * 128 * 64);
  KernelCase test = AttentionBackward();
  EXPECT_EQ(CallsOf(test), 1);
  // Two samples at a time are 2, 2 and 1. Two groups at a time are 2 and 1 of each sample.
  for (const auto& [groups, calls] : {std::pair(15, 1), {14, 2}, {7, 3}, {2, 10}, {1, 15}}) {
    test.workspace_bytes = kOverhead + groups * kGroup;
    EXPECT_EQ(CallsOf(test), calls) << groups;
  }
  EXPECT_THAT(device_->TakeFallbacks(), Contains(HasSubstr("attention runs in slices too small")));
  test.workspace_bytes = 1024;
  EXPECT_THAT(FallbacksOf(test), ElementsAre(AllOf(HasSubstr("without tensor cores"),
                                                   HasSubstr("bytes of workspace"))));
  EXPECT_EQ(CallsOf(test), 0);
}

TEST_F(CudaLibraryTest, SlicesAConvolutionRatherThanLeaveTheTensorCores) {
  for (KernelCase& test : Convolutions()) {
    EXPECT_EQ(CallsOf(test), 1);
    test.workspace_bytes = 13 << 10;
    EXPECT_EQ(CallsOf(test), 3);
  }
  EXPECT_THAT(device_->TakeFallbacks(), Not(Contains(HasSubstr("without tensor cores"))));
  KernelCase test = Convolutions()[0];
  test.workspace_bytes = 1024;
  EXPECT_THAT(FallbacksOf(test), ElementsAre(AllOf(HasSubstr("without tensor cores"),
                                                   HasSubstr("1.00 KiB of workspace"))));
  EXPECT_EQ(CallsOf(test), 1);
}

TEST_F(CudaLibraryTest, BuildsEachPlanOnce) {
  for (const KernelCase& test : {AttentionBackward(), Convolutions()[0], ProductWithBias()}) {
    const int64_t before = emulator_->counts().library_plans;
    EXPECT_THAT(FallbacksOf(test), IsEmpty());
    const int64_t after_one = emulator_->counts().library_plans;
    EXPECT_GT(after_one, before);
    EXPECT_THAT(FallbacksOf(test), IsEmpty());
    EXPECT_EQ(emulator_->counts().library_plans, after_one) << test.Name();
  }
}

TEST_F(CudaLibraryTest, SaysEachFallbackOnceWithItsReason) {
  Emulate({.no_attention = true, .no_epilogues = true, .no_tensor_core_convolutions = true});
  const std::vector<std::pair<KernelCase, std::string>> expected = {
      {AttentionBackward(), "attention runs without tensor cores, because cuDNN says: no engine"},
      {AttentionBackward(0.1), "because it has dropout"},
      {Convolutions()[0], "a convolution runs without tensor cores, because cuDNN has no engine"},
      {ProductWithBias(), "takes a second kernel, because cuBLASLt cannot choose an algorithm"}};
  for (const auto& [test, reason] : expected) {
    EXPECT_THAT(FallbacksOf(test), ElementsAre(HasSubstr(reason)));
    EXPECT_THAT(FallbacksOf(test), IsEmpty());
  }
}

TEST_F(CudaLibraryTest, SaysWhenALaunchFallsBackForItsAlignment) {
  for (const KernelCase& test : {AttentionBackward(), Convolutions()[0], ProductWithBias()}) {
    CheckKernel(*device_, test,
                [&](KernelRun) { EXPECT_THAT(device_->TakeFallbacks(), IsEmpty()); });
    EXPECT_THAT(device_->TakeFallbacks(), ElementsAre(HasSubstr("not aligned to 16 bytes")));
  }
}

TEST_F(CudaLibraryTest, CanForbidFallbacks) {
  setenv("TROUPE_FORBID_FALLBACKS", "1", 1);
  const absl::Cleanup allow = [] { unsetenv("TROUPE_FORBID_FALLBACKS"); };
  const std::unique_ptr<Device> strict = backend_->NewDevice(0).value();
  EXPECT_EQ(strict->NewKernel(AttentionBackward().Spec()).status(), absl::OkStatus());
  const KernelCase with_dropout = AttentionBackward(0.1);
  EXPECT_THAT(strict->NewKernel(with_dropout.Spec()).status().message(),
              HasSubstr("it has dropout, and TROUPE_FORBID_FALLBACKS is set"));
}

TEST_F(CudaLibraryTest, NeedsNoAlgorithmForAnAlignmentThatAProductDoesNotHave) {
  Emulate({.no_unaligned_products = true});
  KernelCase test = ProductWithBias();
  EXPECT_THAT(FallbacksOf(test), IsEmpty());
  test.op = ops::kMatmul({});
  test.inputs.pop_back();
  EXPECT_THAT(FallbacksOf(test), IsEmpty());
  // The second matrix of this batch can only be unaligned.
  const KernelCase odd = {
      ops::kMatmul({}), {Output({2, 3, 3}), Output({2, 3, 3})}, {Output({2, 3, 3})}};
  EXPECT_THAT(device_->NewKernel(odd.Spec()).status().message(),
              HasSubstr("cuBLASLt cannot choose an algorithm"));
}

}  // namespace
}  // namespace troupe
