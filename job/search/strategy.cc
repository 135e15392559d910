#include "job/search/strategy.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "job/search/annotate.h"

namespace troupe {
namespace {

// By PipelineSchedule.
constexpr std::array<std::string_view, 4> kScheduleNames = {"1f1b", "interleaved", "zero_bubble",
                                                            "auto"};
constexpr std::array kSchedulesInJob = {proto::Pipeline::ONE_F_ONE_B, proto::Pipeline::DEFAULT,
                                        proto::Pipeline::ZERO_BUBBLE, proto::Pipeline::AUTO};

}  // namespace

absl::StatusOr<PipelineSchedule> ParseSchedule(std::string_view text) {
  const auto* found = std::ranges::find(kScheduleNames, absl::AsciiStrToLower(text));
  if (found != kScheduleNames.end())
    return static_cast<PipelineSchedule>(found - kScheduleNames.begin());
  return Refusal("--schedule must be 1f1b, interleaved, zero_bubble or auto, not '", text, "'");
}

absl::StatusOr<JobFile> WithStrategy(JobFile file, const Strategy& strategy,
                                     const Hardware& hardware, const proto::Job* like) {
  proto::Job& job = file.job;
  if (!job.has_train() && (strategy.zero || strategy.micro_batches || strategy.recompute)) {
    return Refusal(file.name, ": --zero, --micro_batches and --recompute need a job with `train`");
  }
  if (!job.has_train() && strategy.schedule)
    return Refusal(file.name, ": --schedule needs a job with `train`");
  if (strategy.zero) job.mutable_train()->set_zero(*strategy.zero);
  if (strategy.micro_batches) job.mutable_train()->set_micro_batches(*strategy.micro_batches);
  if (strategy.schedule) {
    proto::Pipeline& pipeline = *job.mutable_train()->mutable_pipeline();
    pipeline.set_schedule(kSchedulesInJob[static_cast<size_t>(*strategy.schedule)]);
    if (strategy.memory_limit) pipeline.set_memory_limit(*strategy.memory_limit);
  }
  if (strategy.hardware) *job.mutable_hardware() = *strategy.hardware;
  const Hardware costs =
      strategy.hardware ? HardwareOf(*strategy.hardware, job.train().precision()) : hardware;
  if (strategy.recompute)
    TROUPE_RETURN_IF_ERROR(
        AnnotateRecomputation(file, *strategy.recompute, costs, strategy.only_cheap));
  if (!strategy.mesh) return file;
  const MeshOptions options = {
      .chunks =
          strategy.chunks.value_or(strategy.schedule == PipelineSchedule::kInterleaved ? 2 : 1),
      .in_a_v = job.train().pipeline().schedule() == proto::Pipeline::ZERO_BUBBLE,
      .recomputes_experts = strategy.recompute.value_or(true)};
  TROUPE_RETURN_IF_ERROR(AnnotateWithMesh(file, *strategy.mesh, costs, like, options));
  return file;
}

std::string ToString(const Strategy& strategy) {
  std::vector<std::string> flags;
  if (strategy.mesh) flags.push_back("--layout=" + ToString(*strategy.mesh));
  if (strategy.zero) flags.push_back(absl::StrCat("--zero=", *strategy.zero));
  if (strategy.micro_batches)
    flags.push_back(absl::StrCat("--micro_batches=", *strategy.micro_batches));
  if (strategy.schedule) {
    flags.push_back(
        absl::StrCat("--schedule=", kScheduleNames[static_cast<size_t>(*strategy.schedule)]));
  }
  if (strategy.chunks) flags.push_back(absl::StrCat("--chunks=", *strategy.chunks));
  if (strategy.recompute) {
    flags.emplace_back(!*strategy.recompute  ? "--norecompute"
                       : strategy.only_cheap ? "--recompute_cheap"
                                             : "--recompute");
  }
  return flags.empty() ? "the job as written" : absl::StrJoin(flags, " ");
}

}  // namespace troupe
