#include "runtime/drivers/run.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/byte_size.h"
#include "comm/host_collectives.h"
#include "job/compile.h"
#include "job/lower/lower.h"
#include "job/optimizers/settings.h"
#include "job/plan/plan.h"
#include "runtime/drivers/average_file.h"
#include "runtime/drivers/evaluator.h"
#include "runtime/drivers/preflight.h"
#include "runtime/observe/progress.h"
#include "runtime/session/session.h"
#include "runtime/session/tensor_file.h"

namespace troupe {
namespace {

constexpr int kDefaultMostSkippedSteps = 10;

// Drives a session through a job's steps, evaluations and checkpoints. Work that only this rank
// does goes through Agree, so that one rank's refusal stops them all.
class RankRun {
 public:
  RankRun(const JobFile& file, const proto::RunOptions& options, const Process& process, Rank& rank)
      : file_(file),
        job_(file.job),
        options_(options),
        process_(process),
        rank_(rank),
        session_(SessionSetup()) {}

  absl::Status Run() {
    TROUPE_RETURN_IF_ERROR(session_.ReportNotices());
    std::vector<proto::Plan> plans;
    TROUPE_RETURN_IF_ERROR(Agree(Compile(plans)));
    TROUPE_RETURN_IF_ERROR(CheckRanksAgree(*rank_.host, job_, options_, *dataset_));
    TROUPE_ASSIGN_OR_RETURN(plans_, session_.AddPlans(std::move(plans)));
    TROUPE_RETURN_IF_ERROR(SetState());
    TROUPE_RETURN_IF_ERROR(Agree(OpenFiles()));
    TROUPE_RETURN_IF_ERROR(session_.StartTrace(step_plan(), options_, done_));
    TROUPE_RETURN_IF_ERROR(Start());
    TROUPE_RETURN_IF_ERROR(session_.ReportNotices());

    const absl::Status trained = Train();
    bool stopped = absl::IsCancelled(trained);
    absl::Status status = stopped ? absl::OkStatus() : trained;
    // The weights are safe before anything else can fail.
    if (status.ok()) status = Save();
    if (status.ok() && evaluator_ && !stopped) {
      const absl::Status evaluated = Evaluate();
      stopped = absl::IsCancelled(evaluated);
      if (!stopped) status = evaluated;
    }
    if (status.ok()) status = session_.ReportNotices();
    TROUPE_RETURN_IF_ERROR(Finish(status));
    return stopped ? absl::CancelledError(absl::StrCat("stopped after step ", done_))
                   : absl::OkStatus();
  }

 private:
  bool leads() const { return rank_.index() == 0; }
  bool has_checkpoints() const { return !options_.checkpoint_dir().empty(); }
  PlanId step_plan() const { return plans_[0]; }
  const proto::Plan& plan() const { return session_.plan(step_plan()); }
  absl::Status Agree(const absl::Status& mine) const { return AgreeOn(*rank_.host, mine); }

  Session::Setup SessionSetup() {
    const int limit = options_.most_skipped_steps();
    return {.rank = &rank_,
            .notify = [this](const std::string& notice) { process_.Notify(notice); },
            .skipped_steps = {limit > 0 ? limit : kDefaultMostSkippedSteps, "--most_skipped_steps"},
            .before_firing = process_.before_firing,
            .wants_stop = [this] { return WantsStop(); }};
  }

  bool WantsStop() const {
    return (process_.stop != nullptr && *process_.stop) || session_.checkpoint_failed();
  }

  // Gives the step's plan, and then one for each part of the evaluation.
  absl::Status Compile(std::vector<proto::Plan>& plans) {
    const Target& target = rank_.target;
    TROUPE_ASSIGN_OR_RETURN(const Graph graph, CompileStep(file_, rank_.host->size(), target));
    TROUPE_ASSIGN_OR_RETURN(plans.emplace_back(), Lower(graph, job_, target));
    if (job_.has_train()) optimizer_settings_.emplace(job_);
    TROUPE_ASSIGN_OR_RETURN(steps_, StepsToRun(file_, options_));
    TROUPE_ASSIGN_OR_RETURN(dataset_, Dataset::Open(job_, DataFolder(file_, options_)));
    TROUPE_RETURN_IF_ERROR(CheckVocabularies(graph, job_, *dataset_));
    if (!job_.has_evaluation()) return absl::OkStatus();
    TROUPE_ASSIGN_OR_RETURN(evaluation_,
                            CompileEvaluation(file_, graph, dataset_->held_out_rows(), target));
    session_.Notify(evaluation_.notice);
    for (Evaluation::Part& part : evaluation_.parts) {
      TROUPE_ASSIGN_OR_RETURN(plans.emplace_back(),
                              Lower(std::exchange(part.graph, {}), job_, target));
    }
    return absl::OkStatus();
  }

  // From the newest checkpoint, if there is one.
  absl::Status SetState() {
    if (has_checkpoints()) {
      TROUPE_RETURN_IF_ERROR(session_.OpenCheckpoints(options_));
      TROUPE_RETURN_IF_ERROR(session_.SetCheckpointPlan(step_plan(), job_, dataset_->batches()));
      TROUPE_ASSIGN_OR_RETURN(const std::optional<int64_t> step, session_.Resume(steps_));
      done_ = step.value_or(0);
      if (step) return absl::OkStatus();
    }
    return session_.InitializeVariables(step_plan(), job_.seed(), options_.load());
  }

  absl::Status OpenFiles() {
    if (!options_.save().empty()) {
      TROUPE_ASSIGN_OR_RETURN(tensor_files_.emplace_back(),
                              TensorFile::Open(options_.save(), plan(), plan().variable()));
    }
    if (!options_.save_average().empty()) {
      TROUPE_RETURN_IF_ERROR(average_file_.emplace(plan()).Open(options_.save_average()));
    }
    if (options_.outputs().empty()) return absl::OkStatus();
    if (done_ == steps_) {
      session_.Notify("--outputs is not written, because no step is left to run");
      return absl::OkStatus();
    }
    TROUPE_ASSIGN_OR_RETURN(tensor_files_.emplace_back(),
                            TensorFile::Open(options_.outputs(), plan(), plan().output()));
    return absl::OkStatus();
  }

  absl::Status Start() {
    for (const PlanId id : plans_) TROUPE_RETURN_IF_ERROR(session_.Prepare(id));
    if (job_.has_evaluation()) {
      evaluator_.emplace(session_, *dataset_, job_.input_size(), std::move(evaluation_),
                         std::vector(plans_.begin() + 1, plans_.end()));
    }
    if (leads() && process_.progress != nullptr) {
      const int ranks = rank_.host->size();
      *process_.progress << absl::StrFormat(
          "%s on %d %s (%s), %s planned on rank 0\n",
          job_.name().empty() ? file_.name : job_.name(), ranks, ranks == 1 ? "rank" : "ranks",
          rank_.device->description(), FormatBytes(PeakBytes(plan())));
    }
    absl::StatusOr<std::unique_ptr<Progress>> progress =
        Progress::Open({leads() ? process_.progress : nullptr, &job_, leads() ? &options_ : nullptr,
                        done_, steps_});
    TROUPE_RETURN_IF_ERROR(Agree(progress.status()));
    progress_ = *std::move(progress);
    return absl::OkStatus();
  }

  absl::Status Train() {
    const auto feed = [this](int input, int64_t step, Region& region, void* out) {
      return dataset_->ReadTraining(input, step, region, out);
    };
    absl::Status gradients;  // The watch's error names its own steps.
    const auto after_step = [&](const StepResult& result) {
      done_ = result.step + 1;
      if (!job_.has_train()) return;
      const GradientWatch::Verdict verdict = result.gradients.value_or(GradientWatch::Verdict());
      gradients.Update(verdict.status);
      progress_->StepEnded(
          done_, *result.metrics.Find("loss"),
          job_.train().clip_norm() > 0 ? std::optional(verdict.norm) : std::nullopt);
    };
    const auto steps_until = [&](int64_t every) {
      return every > 0 ? every - done_ % every : INT64_MAX;
    };
    while (done_ < steps_) {
      const int64_t to_checkpoint = steps_until(options_.checkpoint_every());
      const int64_t to_evaluation = steps_until(job_.evaluation().every());
      const int64_t count = std::min({steps_ - done_, to_checkpoint, to_evaluation});
      const StepSettings first = {done_, optimizer_settings_ ? &*optimizer_settings_ : nullptr};
      const absl::Status status = session_.Run(step_plan(), first, count, feed, after_step);
      TROUPE_RETURN_IF_ERROR(gradients);
      TROUPE_RETURN_IF_ERROR(Annotate(status, absl::StrCat("step ", done_ + 1)));
      if (done_ == steps_) break;
      // The session remembers a failure, and gives it again once --save is written.
      if (count == to_checkpoint && !session_.BeginCheckpoint(done_).ok())
        return absl::CancelledError();
      if (count == to_evaluation) TROUPE_RETURN_IF_ERROR(Evaluate());
    }
    return absl::OkStatus();
  }

  absl::Status Evaluate() {
    const absl::StatusOr<EvaluationResult> result = evaluator_->Run(done_);
    if (!result.ok()) return Annotate(result.status(), "in the held-out data");
    progress_->Evaluated(done_, *result);
    return absl::OkStatus();
  }

  absl::Status Save() {
    absl::Status status;
    if (has_checkpoints()) {
      status.Update(session_.BeginCheckpoint(done_));
      status.Update(session_.FinishCheckpoint());
    }
    for (TensorFile& file : tensor_files_)
      status.Update(file.Write(rank_, session_.state(step_plan())));
    if (average_file_) status.Update(average_file_->Write(rank_, session_, step_plan()));
    return status;
  }

  absl::Status Finish(absl::Status status) {
    status.Update(session_.FinishTrace(status));
    const absl::Status reported = progress_->Finish();
    return status.ok() ? Agree(reported) : status;
  }

  const JobFile& file_;
  const proto::Job& job_;
  const proto::RunOptions& options_;
  const Process& process_;
  Rank& rank_;

  int64_t steps_ = 0;
  int64_t done_ = 0;  // Of those, in earlier runs too.
  std::unique_ptr<Dataset> dataset_;
  Evaluation evaluation_;  // Until the evaluator takes it.
  std::optional<OptimizerSettings> optimizer_settings_;
  Session session_;            // After the dataset and the settings, which its threads read.
  std::vector<PlanId> plans_;  // As Compile gives them.
  std::vector<TensorFile> tensor_files_;
  std::optional<AverageFile> average_file_;
  std::unique_ptr<Progress> progress_;
  std::optional<Evaluator> evaluator_;
};

}  // namespace

void Process::Notify(const std::string& notice) const {
  if (notices != nullptr && !notice.empty()) *notices << "troupe: note: " << notice << '\n';
}

std::filesystem::path DataFolder(const JobFile& file, const proto::RunOptions& options) {
  if (!options.data_dir().empty()) return options.data_dir();
  return std::filesystem::path(file.name).parent_path();
}

absl::Status RunRank(const JobFile& file, const proto::RunOptions& options, const Process& process,
                     Transport& host) {
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Rank> rank,
                          Rank::Open(host, process.cuda, options));
  return RankRun(file, options, process, *rank).Run();
}

}  // namespace troupe
