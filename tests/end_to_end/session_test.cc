#include "runtime/session/session.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "job/compile.h"
#include "job/lower/lower.h"
#include "job/optimizers/settings.h"

#define ASSERT_OK(...) ASSERT_EQ((__VA_ARGS__), absl::OkStatus())

namespace troupe {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

// The loss is the sum of x * w, so the gradient of each weight is the sum of its column of x.
JobFile JobFor(int64_t rows, const std::string& name, const std::string& sbp) {
  const std::string text = absl::StrFormat(
      R"job(input { name: "x" shape: [%d, 2] sbp: "S(0)" }
            variable { name: "%s" shape: [2] sbp: "%s" init { constant: 1 } }
            op { input: ["x", "%s"] output: "y" mul {} }
            op { input: "y" output: "loss" sum {} }
            train { loss: "loss" sgd { lr: 1 momentum: 0.5 } })job",
      rows, name, sbp, name);
  return ParseJob(text, "job").value();
}

StepSettings SettingsOf(int64_t step) {
  static const OptimizerSettings kOptimizer(JobFor(4, "w", "B").job);
  return {step, &kOptimizer};
}

proto::Plan PlanFor(const Rank& rank, int64_t rows, const std::string& name = "w",
                    const std::string& sbp = "B") {
  const JobFile file = JobFor(rows, name, sbp);
  return Lower(CompileStep(file, rank.host->size(), rank.target).value(), file.job, rank.target)
      .value();
}

absl::Status FeedOnes(int /*input*/, int64_t /*step*/, Region& region, void* out) {
  std::fill_n(static_cast<float*>(out), ElementCount(region.shape), 1.0F);
  return absl::OkStatus();
}

double LossOf(Session& session, PlanId plan, int64_t step) {
  const absl::StatusOr<StepResult> result = session.Step(plan, SettingsOf(step), FeedOnes);
  EXPECT_EQ(result.status(), absl::OkStatus());
  return result.ok() ? *result->metrics.Find("loss") : 0;
}

std::vector<float> WeightsOf(const Session& session, PlanId plan) {
  std::vector<float> weights(2);
  EXPECT_EQ(session.Read(plan, session.plan(plan).variable(0),
                         std::as_writable_bytes(std::span(weights))),
            absl::OkStatus());
  return weights;
}

// On two ranks, with a plan for batches of four rows.
void InSession(const std::function<void(Rank&, Session&, PlanId)>& body) {
  proto::RunOptions options;
  options.set_threads(1);
  ASSERT_OK(RunOnThreads(2, [&](Transport& host) -> absl::Status {
    TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Rank> rank, Rank::Open(host, nullptr, options));
    Session session({rank.get()});
    TROUPE_ASSIGN_OR_RETURN(const PlanId plan, session.AddPlan(PlanFor(*rank, 4)));
    TROUPE_RETURN_IF_ERROR(session.InitializeVariables(plan, {}));
    body(*rank, session, plan);
    return absl::OkStatus();
  }));
}

TEST(SessionTest, LaterPlansShareTheVariablesAndTheOptimiserState) {
  InSession([](Rank& rank, Session& session, PlanId small) {
    EXPECT_EQ(LossOf(session, small, 0), 8);
    EXPECT_THAT(WeightsOf(session, small), Each(1 - 4));
    // This one needs more scratch than there is.
    const absl::StatusOr<PlanId> large = session.AddPlan(PlanFor(rank, 1000));
    ASSERT_OK(large.status());
    ASSERT_GT(Executor::ScratchBytes(session.plan(*large)),
              Executor::ScratchBytes(session.plan(small)));
    EXPECT_EQ(LossOf(session, *large, 1), -3 * 2000);
    EXPECT_THAT(WeightsOf(session, small), Each(-3 - (2 + 1000)));
    EXPECT_EQ(LossOf(session, small, 2), -1005 * 8);
    session.RemovePlan(small);
    EXPECT_THAT(WeightsOf(session, *large), Each(-1005 - (501 + 4)));
  });
}

TEST(SessionTest, RefusesAPlanWithOtherVariables) {
  InSession([](Rank& rank, Session& session, PlanId plan) {
    EXPECT_THAT(session.AddPlan(PlanFor(rank, 4, "v")).status().message(),
                HasSubstr("a variable 'v', which earlier plans lack"));
    EXPECT_THAT(session.AddPlan(PlanFor(rank, 4, "w", "S(0)")).status().message(),
                HasSubstr("stores 'w' with another dtype, shape or layout"));
    EXPECT_EQ(LossOf(session, plan, 0), 8);
  });
}

TEST(SessionTest, AStepReadsWhatWasWritten) {
  InSession([](Rank& /*rank*/, Session& session, PlanId plan) {
    const proto::StoredTensor& variable = session.plan(plan).variable(0);
    const std::vector<float> weights = {2, 3};
    EXPECT_THAT(session.Write(plan, variable, std::as_bytes(std::span(weights).first(1))).message(),
                HasSubstr("holds 8 bytes of 'w', not 4"));
    ASSERT_OK(session.Write(plan, variable, std::as_bytes(std::span(weights))));
    EXPECT_EQ(LossOf(session, plan, 0), 4 * (2 + 3));
  });
}

TEST(SessionTest, GoesOnAfterBadDataWithAnotherStepInFlight) {
  InSession([](Rank& rank, Session& session, PlanId plan) {
    const auto feed = [&](int input, int64_t step, Region& region, void* out) {
      if (step == 11 && rank.index() == 1) return Refusal("a bad row");
      return FeedOnes(input, step, region, out);
    };
    std::vector<int64_t> ended;
    const auto note = [&](const StepResult& result) { ended.push_back(result.step); };
    EXPECT_THAT(session.Run(plan, SettingsOf(10), 5, feed, note).message(), HasSubstr("a bad row"));
    EXPECT_THAT(WeightsOf(session, plan), Each(1 - 4));
    ASSERT_OK(session.Run(plan, SettingsOf(11), 2, FeedOnes, note));
    EXPECT_THAT(ended, ElementsAre(10, 11, 12));
    EXPECT_THAT(WeightsOf(session, plan), Each(1 - 4 - 6 - 7));
  });
}

}  // namespace
}  // namespace troupe
