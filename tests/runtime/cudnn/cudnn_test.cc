// Troupe's attention and convolutions against the real cuDNN, for an H100 that is not there. The
// shapes are those in the plans of the examples, at their own sizes and at the benchmarks'.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "job/kinds/images.h"
#include "job/kinds/layers.h"
#include "job/plan/plan.h"
#include "runtime/cuda/cuda_device.h"
#include "runtime/cuda/cudnn_attention.h"
#include "runtime/execute/bind.h"
#include "tests/comm/subprocess.h"
#include "tests/runtime/cudnn/deviceless.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

using testing::IsEmpty;

// What a program of examples/ prints for these flags.
std::string Printed(const std::string& command) {
  const ProcessResult result = RunProcess(absl::StrSplit("examples/" + command, ' '));
  EXPECT_EQ(result.exit_status, 0) << result.errors;
  return result.output;
}

std::string Llama(const std::string& sizes) { return Printed("llama --layers=1 " + sizes); }

class RealCudnnTest : public testing::Test {
 protected:
  void TearDown() override { cudnn_ = {}; }

  // `settings` are fields of the job's `train`.
  static proto::Plan PlanFor(const std::string& job, const std::string& settings,
                             int64_t memory_limit = INT64_MAX) {
    Target target = kGpu;
    target.memory_limit = memory_limit;
    const std::string text = absl::StrReplaceAll(job, {{"\ntrain {", "\ntrain { " + settings}});
    return PlanOf({.text = text}, 1, "", target);
  }

  // Prepares each of the plan's calls to cuDNN, and captures it in a CUDA graph. The emulated
  // runtime ends the test if a captured call copies from the host. Returns the most executions that
  // one call took.
  size_t Check(const proto::Plan& plan) {
    size_t most = 0;
    for (const OpKind kind :
         std::initializer_list<OpKind>{ops::kAttention, ops::kAttentionBackward, ops::kConv2d,
                                       ops::kConv2dBackwardInput, ops::kConv2dBackwardWeight}) {
      for (const proto::Instruction& instruction : Kernels(plan, kind)) {
        SCOPED_TRACE(absl::StrCat(kind.name(), " ", instruction.name()));
        most = std::max(most, Check(plan, instruction));
      }
    }
    return most;
  }

  size_t Check(const proto::Plan& plan, const proto::Instruction& instruction) {
    const KernelSpec spec = KernelSpecOf(plan, instruction);
    const int64_t planned = spec.workspace_bytes.value_or(plan.memory().workspace_bytes());
    const std::unique_ptr<Kernel> kernel = device_->NewKernel(spec).value();

    // Nothing runs, so the operands need only be aligned.
    const Buffer memory = device_->Allocate(1).value();
    const std::vector<void*> pointers(spec.inputs.size() + spec.outputs.size(), memory.get());
    cudnn_.executions.clear();
    const auto launches = [&](Stream& stream) {
      return kernel->Run({.inputs = std::span(pointers).first(spec.inputs.size()),
                          .outputs = std::span(pointers).last(spec.outputs.size()),
                          .stream = &stream,
                          .workspace = std::span(memory.get(), planned)});
    };
    EXPECT_EQ(device_->Record(launches).status(), absl::OkStatus());
    EXPECT_THAT(device_->TakeFallbacks(), IsEmpty());
    EXPECT_FALSE(cudnn_.executions.empty());
    for (const DevicelessCudnn::Execution& execution : cudnn_.executions) {
      EXPECT_TRUE(execution.on_tensor_cores);
      EXPECT_LE(execution.workspace_bytes, planned);
    }
    return cudnn_.executions.size();
  }

  DevicelessCudnn& cudnn_ = DevicelessCudnn::Get();
  std::unique_ptr<Device> device_ = cuda::NewCudaDevice(0, "").value();
};

constexpr const char* kNondeterministic = "\nnondeterministic: true";
constexpr const char* kLlama1B = "--width=2048 --heads=32 --groups=8 --context=2048 --batch=4";

TEST_F(RealCudnnTest, AttendsOnTensorCoresInOneCall) {
  const std::vector<std::string> jobs = {
      ReadText("examples/gpt.txtpb"),
      Llama("--batch=12"),
      Llama("--width=768 --heads=12 --groups=12 --context=1024 --batch=16"),  // GPT-2's sizes.
      Gpt({.batch = 16, .time = 1024, .width = 768, .heads = 12, .layers = 1}).text +
          "train { loss: 'loss' steps: 1 sgd { lr: 1 } }",
      Llama(kLlama1B),
      Llama("--width=1024 --heads=8 --groups=1 --context=4096 --batch=1"),  // An eighth of 70B.
      Llama("--width=4096 --heads=32 --groups=8 --context=8192 --batch=1")};
  for (size_t index = 0; index < jobs.size(); ++index) {
    SCOPED_TRACE(absl::StrCat("job ", index));
    EXPECT_EQ(Check(PlanFor(jobs[index], "precision: BF16")), 1);
    EXPECT_EQ(Check(PlanFor(jobs[index] + kNondeterministic, "precision: BF16")), 1);
  }
}

// `fields` are attention's own, and `masks` the further inputs that they name.
std::string Masked(int64_t time, int64_t groups, const std::string& fields,
                   const std::string& masks = "") {
  return absl::Substitute(R"(
      input { name: "keys" shape: [8, $0] dtype: BOOL }
      input { name: "segments" shape: [8, $0] dtype: I32 }
      variable { name: "q" shape: [8, 12, $0, 64] }
      variable { name: "k" shape: [8, $1, $0, 64] }
      variable { name: "bias" shape: [1, 12, $0, $0] }
      op { output: "y" input: ["q", "k", "k"$3] attention { $2 } }
      op { output: "loss" input: "y" sum {} }
train { loss: "loss" steps: 1 sgd { lr: 1 } })",
                          time, groups, fields, masks);
}

TEST_F(RealCudnnTest, AttendsOnTensorCoresWithEveryKindOfMask) {
  for (const std::string& job : {
           Masked(512, 12, "key_mask: true dropout: 0.1", ", 'keys'"),                // BERT.
           Masked(1000, 12, "causal: true key_mask: true dropout: 0.1", ", 'keys'"),  // GPT-2.
           Masked(1024, 2, "causal: true segment_ids: true", ", 'segments'"),  // Packed text.
           Masked(1024, 4, "causal: true key_mask: true window_left: 255", ", 'keys'"),  // Mistral.
           Masked(197, 12, ""),                                                          // ViT.
           Masked(301, 12, "bias: true key_mask: true", ", 'keys', 'bias'"),             // T5.
       }) {
    SCOPED_TRACE(job);
    EXPECT_EQ(Check(PlanFor(job, "precision: BF16")), 1);
    EXPECT_EQ(Check(PlanFor(job + kNondeterministic, "precision: BF16")), 1);
  }
}

TEST_F(RealCudnnTest, StaysOnTensorCoresInSlicesThatFillTheGpuWhenMemoryIsShort) {
  const std::string job = Llama(absl::StrCat(kLlama1B, " --hidden=2048"));
  const proto::Plan free = PlanFor(job, "precision: BF16");
  const int64_t limit = PeakBytes(free) - free.memory().own_workspace_bytes() / 2;
  const proto::Plan tight = PlanFor(job, "precision: BF16", limit);
  EXPECT_LE(PeakBytes(tight), limit);
  EXPECT_EQ(Check(tight), 2);
}

TEST_F(RealCudnnTest, ConvolvesOnTensorCoresInOneCall) {
  for (const char* precision : {"precision: BF16", "precision: TF32"}) {
    EXPECT_EQ(Check(PlanFor(ReadText("examples/convolutional.txtpb"), precision)), 1) << precision;
  }
  for (const int batch : {1, 16, 256}) {
    const std::string job = Printed(absl::StrCat("resnet50 --batch=", batch));
    SCOPED_TRACE(absl::StrCat("batch ", batch));
    EXPECT_EQ(Check(PlanFor(job, "precision: BF16")), 1);
    EXPECT_EQ(Check(PlanFor(job + kNondeterministic, "precision: BF16")), 1);
  }
}

// Up to 9.15.0, for keys that are no multiple of 128, the frontend makes up lengths on the host.
TEST_F(RealCudnnTest, CapturesNoCopyFromTheHostUnderAnOlderCudnn) {
  cudnn_.claimed_version = 91'400;
  EXPECT_EQ(Check(PlanFor(ReadText("examples/gpt.txtpb"), "precision: BF16")), 1);

  const auto capture_without_lengths = [&] {
    cudnnHandle_t handle = nullptr;
    cudnnCreate(&handle);
    const cuda::CudnnAttention::Problem::Strides strides = {64 * 32L, 64 * 32L, 32};
    const cuda::CudnnAttention attention =
        cuda::CudnnAttention::Prepare(
            handle, {1, 1, 1, 64, 64, 32, 32, strides, strides, strides, strides, 1, std::nullopt,
                     0, true, true, false, INT64_MAX})
            .value();
    const Buffer memory = device_->Allocate(attention.workspace_bytes).value();
    cuda::CudnnAttention::Pointers pointers = {};
    std::fill_n(pointers.begin(), cuda::CudnnAttention::kQueryLengths, memory.get());
    const auto launches = [&](Stream& stream) {
      return attention.start(pointers, memory.get(),
                             static_cast<cudaStream_t>(stream.native_handle()));
    };
    device_->Record(launches).IgnoreError();
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(capture_without_lengths(), "a copy of pageable memory");
}

}  // namespace
}  // namespace troupe
