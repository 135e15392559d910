#include "runtime/run.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/byte_size.h"
#include "comm/host_collectives.h"
#include "comm/thread_transport.h"
#include "job/compile.h"
#include "job/lower/lower.h"
#include "job/plan/plan.h"
#include "runtime/checkpoint/checkpointer.h"
#include "runtime/evaluator.h"
#include "runtime/first_values.h"
#include "runtime/gradient_watch.h"
#include "runtime/observe/progress.h"
#include "runtime/preflight.h"
#include "runtime/tensor_file.h"

namespace troupe {
namespace {

// Work that only this rank does goes through Agree, so that one rank's refusal stops them all.
class RankRun {
 public:
  RankRun(const JobFile& file, const proto::RunOptions& options, const Process& process, Rank& rank)
      : file_(file), job_(file.job), options_(options), process_(process), rank_(rank) {}

  absl::Status Run() {
    TROUPE_RETURN_IF_ERROR(process_.PassOnNotices(rank_));
    TROUPE_RETURN_IF_ERROR(Agree(Compile()));
    TROUPE_RETURN_IF_ERROR(CheckRanksAgree(*rank_.host, job_, options_, *dataset_));
    TROUPE_ASSIGN_OR_RETURN(arena_, Arena::Allocate(rank_, plans_));
    TROUPE_RETURN_IF_ERROR(SetState());
    TROUPE_RETURN_IF_ERROR(Agree(OpenFiles()));
    TROUPE_ASSIGN_OR_RETURN(trace_, Trace::Open(plan(), options_, rank_, done_));
    TROUPE_RETURN_IF_ERROR(Start());
    TROUPE_RETURN_IF_ERROR(process_.PassOnNotices(rank_));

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
    if (status.ok()) status = process_.PassOnNotices(rank_);
    TROUPE_RETURN_IF_ERROR(Finish(status));
    return stopped ? absl::CancelledError(absl::StrCat("stopped after step ", done_))
                   : absl::OkStatus();
  }

 private:
  bool leads() const { return rank_.index() == 0; }
  const proto::Plan& plan() const { return plans_[0]; }
  absl::Status Agree(const absl::Status& mine) const { return AgreeOn(*rank_.host, mine); }

  void Notify(const std::string& notice) const {
    if (leads()) process_.Notify(notice);
  }

  absl::Status Compile() {
    const Target& target = rank_.target;
    TROUPE_ASSIGN_OR_RETURN(const Graph graph, CompileStep(file_, rank_.host->size(), target));
    TROUPE_ASSIGN_OR_RETURN(plans_.emplace_back(), Lower(graph, job_, target));
    TROUPE_ASSIGN_OR_RETURN(steps_, StepsToRun(file_, options_));
    TROUPE_ASSIGN_OR_RETURN(dataset_, Dataset::Open(job_, DataFolder(file_, options_)));
    TROUPE_RETURN_IF_ERROR(CheckVocabularies(graph, job_, *dataset_));
    if (!job_.has_evaluation()) return absl::OkStatus();
    TROUPE_ASSIGN_OR_RETURN(const int64_t batch, EvaluationBatch(file_));
    evaluation_parts_ = Evaluator::PartsOf(dataset_->held_out_rows(), batch);
    for (const Evaluator::Part& part : evaluation_parts_) {
      TROUPE_ASSIGN_OR_RETURN(const Graph evaluation,
                              CompileEvaluation(file_, graph, part.batch, target));
      TROUPE_ASSIGN_OR_RETURN(plans_.emplace_back(), Lower(evaluation, job_, target));
    }
    return absl::OkStatus();
  }

  // From the newest checkpoint, if there is one.
  absl::Status SetState() {
    if (!options_.checkpoint_dir().empty()) {
      TROUPE_ASSIGN_OR_RETURN(
          checkpointer_,
          Checkpointer::Open({&job_, &options_, &plan(), &rank_, &arena_, dataset_->batches(),
                              [this](const std::string& notice) { Notify(notice); }}));
      TROUPE_ASSIGN_OR_RETURN(const std::optional<int64_t> step, checkpointer_->Resume(steps_));
      done_ = step.value_or(0);
      if (step) return absl::OkStatus();
    }
    const absl::StatusOr<std::string> notice = SetFirstValues(
        plan(), job_.seed(), options_.load(), arena_, *rank_.streams[proto::Actor::COMPUTE]);
    TROUPE_RETURN_IF_ERROR(Agree(notice.status()));
    Notify(*notice);
    return absl::OkStatus();
  }

  absl::Status OpenFiles() {
    if (!options_.save().empty()) {
      TROUPE_ASSIGN_OR_RETURN(tensor_files_.emplace_back(),
                              TensorFile::Open(options_.save(), plan(), plan().variable()));
    }
    if (options_.outputs().empty()) return absl::OkStatus();
    if (done_ == steps_) {
      Notify("--outputs is not written, because no step is left to run");
      return absl::OkStatus();
    }
    TROUPE_ASSIGN_OR_RETURN(tensor_files_.emplace_back(),
                            TensorFile::Open(options_.outputs(), plan(), plan().output()));
    return absl::OkStatus();
  }

  absl::Status Start() {
    const auto read = [this](int input, int64_t step, Region& region, void* out) {
      return dataset_->ReadTraining(input, step, region, out);
    };
    const auto wants_stop = [this] {
      return (process_.stop != nullptr && *process_.stop) ||
             (checkpointer_ != nullptr && checkpointer_->failed());
    };
    TROUPE_ASSIGN_OR_RETURN(executor_,
                            Executor::Create({&plan(), &rank_, &arena_, read, trace_.get(),
                                              process_.before_firing, done_, wants_stop}));
    if (job_.has_evaluation()) {
      TROUPE_ASSIGN_OR_RETURN(
          evaluator_,
          Evaluator::Create(evaluation_parts_, std::span(plans_).subspan(1), *dataset_,
                            {.rank = &rank_, .arena = &arena_, .wants_stop = wants_stop}));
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
    GradientWatch gradients(plan(), options_.most_skipped_steps());
    const auto after_step = [&](int64_t step) {
      done_ = step + 1;
      if (!job_.has_train()) return;
      const GradientWatch::Verdict verdict = gradients.Observe(done_, executor_->Metrics());
      Notify(verdict.notice);
      if (!gradients.status().ok()) executor_->Stop();
      progress_->StepEnded(
          done_, executor_->Metric("loss"),
          job_.train().clip_norm() > 0 ? std::optional(verdict.norm) : std::nullopt);
    };
    const auto steps_until = [&](int64_t every) {
      return every > 0 ? every - done_ % every : INT64_MAX;
    };
    while (done_ < steps_) {
      const int64_t to_checkpoint = steps_until(options_.checkpoint_every());
      const int64_t to_evaluation = steps_until(job_.evaluation().every());
      const int64_t count = std::min({steps_ - done_, to_checkpoint, to_evaluation});
      const absl::Status status = executor_->Run(count, after_step);
      TROUPE_RETURN_IF_ERROR(gradients.status());
      TROUPE_RETURN_IF_ERROR(Annotate(status, absl::StrCat("step ", done_ + 1)));
      if (done_ == steps_) break;
      // A failure stays with the checkpointer, which gives it again once --save is written.
      if (count == to_checkpoint && !checkpointer_->Begin(done_).ok())
        return absl::CancelledError();
      if (count == to_evaluation) TROUPE_RETURN_IF_ERROR(Evaluate());
    }
    return absl::OkStatus();
  }

  absl::Status Evaluate() {
    const absl::StatusOr<EvaluationResult> result = evaluator_->Run();
    if (!result.ok()) return Annotate(result.status(), "in the held-out data");
    progress_->Evaluated(done_, *result);
    return absl::OkStatus();
  }

  absl::Status Save() {
    absl::Status status;
    if (checkpointer_ != nullptr) {
      status.Update(checkpointer_->Begin(done_));
      status.Update(checkpointer_->Finish());
    }
    for (TensorFile& file : tensor_files_) status.Update(file.Write(rank_, arena_));
    return status;
  }

  absl::Status Finish(absl::Status status) {
    if (trace_ != nullptr) {
      const absl::StatusOr<std::string> notice = trace_->Finish(status);
      if (notice.ok()) process_.Notify(*notice);
      status.Update(notice.status());
    }
    const absl::Status reported = progress_->Finish();
    return status.ok() ? Agree(reported) : status;
  }

  const JobFile& file_;
  const proto::Job& job_;
  const proto::RunOptions& options_;
  const Process& process_;
  Rank& rank_;

  int64_t steps_ = 0;
  int64_t done_ = 0;                // Of those, in earlier runs too.
  std::vector<proto::Plan> plans_;  // The step's, then one for each part of the evaluation.
  std::unique_ptr<Dataset> dataset_;
  std::vector<Evaluator::Part> evaluation_parts_;
  Arena arena_;
  std::vector<TensorFile> tensor_files_;
  std::unique_ptr<Checkpointer> checkpointer_;
  std::unique_ptr<Trace> trace_;
  std::unique_ptr<Progress> progress_;
  std::unique_ptr<Executor> executor_;
  std::optional<Evaluator> evaluator_;
};

}  // namespace

void Process::Notify(const std::string& notice) const {
  if (notices != nullptr && !notice.empty()) *notices << "troupe: note: " << notice << '\n';
}

absl::Status Process::PassOnNotices(Rank& rank) const {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> gathered, rank.GatherNotices());
  if (rank.index() != 0) return absl::OkStatus();
  for (const std::string& notice : gathered) Notify(notice);
  return absl::OkStatus();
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

absl::Status RunOnThreads(int ranks, const std::function<absl::Status(Transport&)>& main) {
  const std::vector<std::unique_ptr<Transport>> transports = NewThreadTransports(ranks);
  std::vector<absl::Status> statuses(ranks);
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] { statuses[rank] = main(*transports[rank]); });
    }
  }
  // The rank that failed knows why; the others were only aborted.
  const auto cause = std::ranges::find_if(statuses, [](const absl::Status& status) {
    return !status.ok() && !absl::IsAborted(status);
  });
  return cause != statuses.end() ? *cause : statuses[0];
}

}  // namespace troupe
