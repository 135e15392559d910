// How Troupe uses cuBLASLt and cuDNN: workspace, slices, caches and fallbacks. The emulated
// libraries can be told what to lack, and count what they are asked for.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <optional>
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
  KernelCase AttentionBackward(std::optional<double> soft_cap = {}) {
    const ops::Attention attributes = {.causal = true, .scale = 0.3, .soft_cap = soft_cap};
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
  constexpr int64_t kOverhead =
      (1 << 20) + (16 << 10);  // For the plan's estimate, and the staging.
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
  EXPECT_THAT(FallbacksOf(test),
              ElementsAre(AllOf(HasSubstr("without tensor cores"), HasSubstr("of workspace"))));
  EXPECT_EQ(CallsOf(test), 0);
}

TEST_F(CudaLibraryTest, GivesCudnnEveryKindOfMaskWholeAndInSlices) {
  constexpr int64_t kKeys = 37;
  const Shape k = {3, 2, kKeys, 8};
  TestTensor padding = cases_.Values({3, kKeys}, DType::kBool);
  std::fill_n(padding.values.begin(), 5, 0);            // The first queries see nothing.
  std::fill_n(padding.values.begin() + 50, 24, 0);      // This sample is short.
  std::fill_n(padding.values.end() - kKeys, kKeys, 0);  // And this one empty.
  const TestTensor segments = cases_.Integers({3, kKeys}, DType::kI64, 0, 3);
  const auto check = [&](ops::Attention op, int64_t queries, const std::vector<TestTensor>& masks) {
    op.scale = 0.3;
    const Shape q = {3, 4, queries, 8};
    const TestTensor shard = cases_.Floats(q).Within({3, 4, kKeys, 8}, {0, 0, kKeys - queries, 0});
    KernelCase forward = {ops::kAttention(op),
                          {shard, cases_.Floats(k), cases_.Floats(k)},
                          {Output(q), Output({3, 4, queries})},
                          7};
    forward.inputs.insert(forward.inputs.end(), masks.begin(), masks.end());
    for (ops::OptionalInput* mask : {&op.key_mask, &op.segment_ids, &op.bias}) {
      if (*mask) mask->index += 3;
    }
    KernelCase backward = {{}, forward.inputs, {Output(q), Output(k), Output(k)}, 7};
    backward.inputs.insert(backward.inputs.begin() + 3, forward.outputs.begin(),
                           forward.outputs.end());
    backward.inputs.insert(backward.inputs.begin(), cases_.Floats(q));
    if (op.bias && masks[0].shape[0] == 1) {
      op.dscores = {3};
      backward.outputs.push_back(Output({3, 4, queries, kKeys}));
    }
    backward.op = ops::kAttentionBackward(op);
    for (KernelCase test : {AttentionInBF16(forward), AttentionInBF16(backward)}) {
      EXPECT_EQ(CallsOf(test), 1) << test.Name();
      test.workspace_bytes = 1 << 20;
      EXPECT_EQ(CallsOf(test), 6) << test.Name();
      if (op.sinks) break;  // The reference of the backward pass knows none.
    }
  };
  for (const int64_t queries : {kKeys, int64_t{18}}) {
    check({.causal = true, .dropout = 0.2, .random = {.key = 3}, .key_mask = {3}}, queries,
          {padding});
    check({.causal = true, .key_mask = {3}, .window_left = 4}, queries, {padding});
    check({.segment_ids = {3}, .window_left = 9, .window_right = 2}, queries, {segments});
    check({.causal = true, .key_mask = {3}, .blind = ops::Blind::kAdded}, queries, {padding});
    check({.causal = true, .key_mask = {3}, .sinks = {4}}, queries, {padding, cases_.Floats({4})});
    // Whole numbers are the same in BF16.
    check({.causal = true, .key_mask = {4}, .bias = {3}}, queries,
          {cases_.Integers({1, 4, queries, kKeys}, DType::kF32, -2, 3), padding});
    check({.bias = {3}}, queries, {cases_.Integers({3, 1, 1, kKeys}, DType::kF32, -2, 3)});
  }
}

TEST_F(CudaLibraryTest, TimesProductsOnRequestAndKeepsItsChoices) {
  const std::string path = testing::TempDir() + "/algorithms.txt";
  setenv("TROUPE_CUBLAS_TUNING", path.c_str(), 1);
  const absl::Cleanup stop = [&] {
    unsetenv("TROUPE_CUBLAS_TUNING");
    std::remove(path.c_str());
  };
  const auto calls_to_prepare = [&] {
    device_ = backend_->NewDevice(0).value();
    const int64_t before = emulator_->counts().library_calls;
    EXPECT_THAT(FallbacksOf(ProductWithBias()), IsEmpty());
    return emulator_->counts().library_calls - before;
  };
  EXPECT_GT(calls_to_prepare(), 0);
  EXPECT_EQ(calls_to_prepare(), 0);
  EXPECT_EQ(CallsOf(ProductWithBias()), 1);

  std::ofstream(path, std::ios::app) << "9\r\n";  // This lengthens the last number.
  device_ = backend_->NewDevice(0).value();
  EXPECT_THAT(FallbacksOf(ProductWithBias()), ElementsAre(HasSubstr("the library does not offer")));
  std::ofstream(path, std::ios::app) << "fastest";
  EXPECT_THAT(backend_->NewDevice(0).status().message(), HasSubstr("line 3 of " + path));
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
      {AttentionBackward(9), "because it has a soft cap"},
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
  const KernelCase capped = AttentionBackward(9);
  EXPECT_THAT(strict->NewKernel(capped.Spec()).status().message(),
              HasSubstr("it has a soft cap, and TROUPE_FORBID_FALLBACKS is set"));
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
