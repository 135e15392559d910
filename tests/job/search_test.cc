#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/byte_size.h"
#include "job/plan/plan.h"
#include "job/search/annotate.h"
#include "job/search/auto_strategy.h"
#include "tests/support/models.h"

namespace troupe {
namespace {

using testing::HasSubstr;

std::string SbpOf(const JobFile& file, const std::string& name) {
  return std::ranges::find(file.job.variable(), name, &proto::Variable::name)->sbp();
}

TEST(Mesh, IsReadFromTheFlag) {
  EXPECT_EQ(ToString(*ParseMesh("tensor=2, data=-1", 8)), "data=4,tensor=2,pipeline=1");
  for (const char* wrong :
       {"data=3", "data=2", "data=-1,tensor=-1", "data=0", "data", "data=2,data=4"}) {
    EXPECT_FALSE(ParseMesh(wrong, 8).ok()) << wrong;
  }
  EXPECT_THAT(ParseMesh("pipline=8", 8).status().message(), HasSubstr("did you mean 'pipeline'?"));
}

TEST(Sizes, AreReadWithTheirUnits) {
  EXPECT_EQ(*ParseBytes("80GiB"), int64_t{80} << 30U);
  EXPECT_EQ(*ParseBytes("1.5 mb"), 1'500'000);
  EXPECT_EQ(*ParseBytes("4096"), 4096);
  for (const char* wrong : {"", "GiB", "-1", "lots", "1e30GB", "nan"})
    EXPECT_FALSE(ParseBytes(wrong).ok()) << wrong;
}

TEST(TensorSplit, FindsColumnsThenRows) {
  for (GptShape shape :
       {GptShape(), GptShape{.time = 128, .width = 128, .heads = 8, .vocabulary = 1000}}) {
    const TestJob job = Trained(Gpt(shape));
    const JobFile file = *LaidOut(job, 4, {.layout = "tensor=4"});
    for (const char* name : {"h1.q.w", "h1.k.w", "h1.v.w", "h1.up.w"})
      EXPECT_EQ(SbpOf(file, name), "S(1)") << name;
    for (const char* name : {"h1.out.w", "h1.down.w", "tokens"})
      EXPECT_EQ(SbpOf(file, name), "S(0)") << name;
    shape.by_hand = shape.sequence_split = true;
    EXPECT_LE(SentBytes(ForecastOf(job, 4, "tensor=4")->plans[0]),
              SentBytes(ForecastOf(Trained(Gpt(shape)), 4)->plans[0]));
  }
}

TEST(TensorSplit, LeavesWhatTheJobSays) {
  TestJob job = Trained(Gpt());
  job.text.insert(job.text.find("name: \"h0.up.w\""), WithSbp("S(0)"));
  const JobFile file = *LaidOut(job, 2, {.layout = "tensor=2"});
  EXPECT_EQ(SbpOf(file, "h0.up.w"), "S(0)");
  EXPECT_EQ(SbpOf(file, "h1.up.w"), "S(1)");
  EXPECT_FALSE(AcceptsMesh(ParseJob(job.text, "")->job, {.data = 2, .tensor = 2}));
}

TEST(TensorSplit, BlamesNoSbpThatTheUserNeverWrote) {
  const Forecast forecast = *ForecastOf(Trained(Gpt()), 4, "data=2,tensor=2");
  const std::string plan = forecast.plans[0].DebugString();
  EXPECT_THAT(plan, HasSubstr("but the layout needs"));
  EXPECT_THAT(plan, testing::Not(HasSubstr("its sbp in the job")));
}

TEST(Stages, AreBalanced) {
  const Forecast forecast =
      *ForecastOf(Trained(Gpt({.time = 32, .width = 64, .layers = 8})), 4, "pipeline=4");
  ASSERT_EQ(forecast.plans.size(), 4);
  const auto bytes = [](const proto::Plan& plan) { return plan.memory().variable_bytes(); };
  EXPECT_LT(bytes(std::ranges::max(forecast.plans, {}, bytes)),
            1.2 * bytes(std::ranges::min(forecast.plans, {}, bytes)));
}

TEST(AutoLayout, SavesMemoryOnlyWhenItMust) {
  const JobFile file = *ParseJob(Trained(Gpt({.batch = 4, .time = 256, .width = 64})).text, "job");
  const auto plan = [&](const ChosenStrategy& chosen) {
    return *MakeForecast(*WithStrategy(file, chosen.strategy, HardwareOf(DeviceKind::kCpu)), 2, {});
  };
  const Forecast roomy = plan(*SearchStrategies(file, {}, 2, INT64_MAX, {}));
  const int64_t limit = PeakBytes(roomy.FullestPlan()) * 3 / 4;
  const ChosenStrategy chosen = *SearchStrategies(file, {}, 2, limit, {});
  EXPECT_LE(PeakBytes(plan(chosen).FullestPlan()), limit);
  EXPECT_GT(plan(chosen).step_seconds, roomy.step_seconds);
  EXPECT_THAT(chosen.explanation, HasSubstr("chose --layout="));

  EXPECT_EQ(SearchStrategies(file, {.zero = 2}, 2, INT64_MAX, {})->strategy.zero, 2);
  EXPECT_THAT(SearchStrategies(file, {}, 2, 1 << 20, {}).status().message(),
              HasSubstr("no layout fits --memory_limit=1.00 MiB: the smallest is over by"));
}

TEST(AutoLayout, SaysThatNothingFitsEvenIfEveryPlanIsOverItsBudget) {
  const JobFile file = *ParseJob(Trained(Decoder({.batch = 16384})).text, "job");
  EXPECT_THAT(SearchStrategies(file, {.micro_batches = 16384}, 1, 1024, {}).status().message(),
              HasSubstr("no layout fits --memory_limit=1.00 KiB"));
}

TEST(AutoLayout, ShowsProgressAndHonoursAStop) {
  const JobFile file = *ParseJob(Trained(Gpt()).text, "job");
  std::vector<std::string> lines;
  const SearchObserver observer = {[&](const std::string& line) { lines.push_back(line); },
                                   [&] { return lines.size() == 2; }};
  EXPECT_TRUE(absl::IsCancelled(SearchStrategies(file, {}, 4, INT64_MAX, {}, observer).status()));
  EXPECT_THAT(lines,
              testing::ElementsAre(HasSubstr("has estimated"), HasSubstr("planned --layout=")));
}

TEST(AutoLayout, TakesTheAxesThatAModelNeeds) {
  const auto chosen = [](const TestJob& model, double share_of_one_rank) {
    const TestJob job = Trained(model);
    const auto limit =
        static_cast<int64_t>(share_of_one_rank * static_cast<double>(PeakBytes(PlanOf(job))));
    return SearchStrategies(*ParseJob(job.text, "job"), {}, 4, limit, {}).value().strategy;
  };
  // One long sample, whose one head of keys no tensor axis can split.
  EXPECT_EQ(chosen(Decoder({.batch = 1, .time = 8192, .key_heads = 1}), 1).mesh->context, 4);
  const Strategy experts =
      chosen(Decoder({.batch = 4, .time = 2, .head_width = 16, .experts = 32}), 0.5);
  EXPECT_GT(experts.mesh->expert * experts.mesh->tensor, 1) << ToString(experts);
}

TEST(Hardware, CorrectsEachKindBetweenItsMeasuredSizes) {
  const JobFile file = *ParseJob(R"(device: "cpu" memory_bytes_per_second: 1e9 ranks_per_host: 4
      link_bytes_per_second: 100 network_bytes_per_second: 10 collective_seconds: 1
      arithmetic { flops: 1 correction { kind: "matmul" seconds: 1 factor: 2 }
                            correction { kind: "matmul" seconds: 100 factor: 4 } })",
                                 "file", "hardware");
  const Hardware hardware = HardwareOf(file.job, DeviceKind::kCpu);
  EXPECT_DOUBLE_EQ(hardware.KernelSeconds("matmul", 10, 0), 30);
  EXPECT_DOUBLE_EQ(hardware.KernelSeconds("matmul", 1000, 0), 4000);
  EXPECT_DOUBLE_EQ(hardware.KernelSeconds("add", 10, 2e9), 12);
  EXPECT_DOUBLE_EQ(hardware.CollectiveSeconds(200, 4, 4), 3);
  EXPECT_DOUBLE_EQ(hardware.CollectiveSeconds(200, 8, 4), 6);
  proto::Hardware broken = file.job.hardware();
  broken.set_link_bytes_per_second(0);
  EXPECT_THAT(CheckHardware(broken).message(), HasSubstr("link_bytes_per_second must be from 1"));
}

TEST(Hardware, CorrectsThinProductsApartIfItCan) {
  Hardware hardware = {.flops = 1, .memory_bytes = 1};
  hardware.corrections["conv2d"] = {{1, 2}};
  EXPECT_EQ(hardware.KernelSeconds("conv2d", 4, 1), 2 * 5);
  hardware.corrections["conv2d/thin"] = {{1, 3}};
  EXPECT_EQ(hardware.KernelSeconds("conv2d", 4, 1), 3 * 5);
  EXPECT_EQ(hardware.KernelSeconds("conv2d", 99, 1), 2 * 100);
}

TEST(AutoLayout, NeverChangesTheMicroBatchesOfBatchNorm) {
  TestJob job;
  job.text = R"(input { name: "x" shape: [64, 4, 4096] } variable { name: "g" shape: 4 }
                variable { name: "m" shape: 4 frozen: true } variable { name: "v" shape: 4 frozen: true })";
  job.Train(
      job.Op("mean {}", {job.Op("tanh {}", {job.Op("batch_norm {}", {"x", "g", "g", "m", "v"})})}));
  const JobFile file = *ParseJob(job.text, "job");
  EXPECT_FALSE(SearchStrategies(file, {}, 2, INT64_MAX, {})->strategy.micro_batches.has_value());
  // Eight micro-batches would fit.
  EXPECT_LT(
      PeakBytes(MakeForecast(*WithStrategy(file, {Mesh{2}, {}, 8}, {}), 2, {})->FullestPlan()),
      6 << 20);
  EXPECT_FALSE(SearchStrategies(file, {}, 2, 6 << 20, {}).ok());
}

}  // namespace
}  // namespace troupe
