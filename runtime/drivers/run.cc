#include "runtime/drivers/run.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/byte_size.h"
#include "base/utf8.h"
#include "comm/host_collectives.h"
#include "job/compile.h"
#include "job/lower/lower.h"
#include "job/optimizers/settings.h"
#include "job/plan/plan.h"
#include "runtime/drivers/average_file.h"
#include "runtime/drivers/evaluator.h"
#include "runtime/drivers/preflight.h"
#include "runtime/drivers/run_log.h"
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
  RankRun(const JobFile& file, const proto::RunOptions& options, const Process& process, Rank& rank,
          RunLog& log)
      : file_(file),
        job_(file.job),
        options_(options),
        process_(process),
        rank_(rank),
        log_(log),
        session_(SessionSetup()) {}

  absl::Status Run() {
    TROUPE_RETURN_IF_ERROR(StartUp());
    const absl::Status trained = Train();
    bool stopped = absl::IsCancelled(trained);
    // The weights are safe before anything else can fail.
    absl::Status status = trained.ok() || stopped ? Save() : SaveAfter(trained);
    if (status.ok() && evaluator_ && !stopped) {
      const absl::Status evaluated = Evaluate();
      stopped = absl::IsCancelled(evaluated);
      if (!stopped) status = evaluated;
    }
    if (status.ok()) status = ReportUnreadableImages();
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
            .wants_stop = [this] { return WantsStop(); },
            .log = [this](const std::string& notice) { log_.Event("note: ", notice); }};
  }

  bool WantsStop() const {
    return (process_.stop != nullptr && *process_.stop) || session_.checkpoint_failed();
  }

  absl::Status StartUp() {
    TROUPE_RETURN_IF_ERROR(session_.ReportNotices());
    std::vector<proto::Plan> plans;
    TROUPE_RETURN_IF_ERROR(Agree(Compile(plans)));
    TROUPE_RETURN_IF_ERROR(CheckSameJob(*rank_.host, job_, options_));
    TROUPE_RETURN_IF_ERROR(CheckSameData(*rank_.host, job_, *dataset_));
    log_.EndPhase("comparing the ranks");
    session_.Notify(OverflowNotice(job_));
    for (const std::string& notice : dataset_->Notices(steps_)) session_.Notify(notice);
    TROUPE_ASSIGN_OR_RETURN(plans_, session_.AddPlans(std::move(plans)));
    log_.EndPhase("allocating memory");
    TROUPE_RETURN_IF_ERROR(SetState());
    log_.EndPhase("setting the variables");
    TROUPE_RETURN_IF_ERROR(Agree(OpenFiles()));
    if (has_checkpoints()) {
      TROUPE_RETURN_IF_ERROR(session_.StartCheckpoints(dataset_->numbering().ToMetadata()));
    }
    TROUPE_RETURN_IF_ERROR(session_.StartTrace(step_plan(), options_, done_));
    log_.EndPhase("opening the outputs");
    TROUPE_RETURN_IF_ERROR(Start());
    log_.DescribePlan(plan(), rank_);
    log_.EndPhase("preparing kernels and communicators");
    return session_.ReportNotices();
  }

  // Gives the step's plan, and then one for each part of the evaluation.
  absl::Status Compile(std::vector<proto::Plan>& plans) {
    const Target& target = rank_.target;
    TROUPE_ASSIGN_OR_RETURN(const Graph graph, CompileStep(file_, rank_.host->size(), target));
    TROUPE_ASSIGN_OR_RETURN(plans.emplace_back(), Lower(graph, job_, target));
    if (job_.has_train()) optimizer_settings_.emplace(job_);
    TROUPE_ASSIGN_OR_RETURN(steps_, StepsToRun(file_, options_));
    lookups_ = FindLookups(graph, job_);
    log_.EndPhase("compiling");
    SharedDataset own;
    SharedDataset& shared = process_.dataset != nullptr ? *process_.dataset : own;
    TROUPE_ASSIGN_OR_RETURN(dataset_, shared.Open(job_, DataFolder(file_, options_)));
    TROUPE_RETURN_IF_ERROR(CheckVocabularies(lookups_, *dataset_));
    log_.EndPhase("opening the data");
    if (!job_.has_evaluation()) return absl::OkStatus();
    TROUPE_ASSIGN_OR_RETURN(evaluation_,
                            CompileEvaluation(file_, graph, dataset_->held_out_rows(), target));
    session_.Notify(evaluation_.notice);
    for (Evaluation::Part& part : evaluation_.parts) {
      TROUPE_ASSIGN_OR_RETURN(plans.emplace_back(),
                              Lower(std::exchange(part.graph, {}), job_, target));
    }
    log_.EndPhase("compiling the evaluation");
    return absl::OkStatus();
  }

  // From the newest checkpoint, if there is one.
  absl::Status SetState() {
    const auto weights = OpenWeights(options_.load());
    const absl::Status opened = Agree(weights.status());
    const InitialValues initial = {job_.seed(), opened.ok() ? weights->get() : nullptr};
    TROUPE_RETURN_IF_ERROR(CheckSameWeights(*rank_.host, initial.file));
    if (has_checkpoints()) {
      TROUPE_ASSIGN_OR_RETURN(const std::optional<Resumption> resumed, Resume(initial));
      if (resumed) {
        // A checkpoint needs no --load, whose file may have been deleted since.
        if (!opened.ok()) session_.Notify(absl::StrCat("ignoring --load: ", opened.message()));
        done_ = resumed->step;
        evaluated_ = resumed->evaluated ? done_ : 0;
        return AdoptNumbering(resumed->metadata, resumed->folder);
      }
    }
    TROUPE_RETURN_IF_ERROR(opened);
    if (initial.file != nullptr) {
      TROUPE_RETURN_IF_ERROR(AdoptNumbering(initial.file->metadata(), options_.load()));
    }
    return session_.InitializeVariables(step_plan(), initial);
  }

  absl::StatusOr<std::optional<Resumption>> Resume(const InitialValues& initial) {
    const absl::StatusOr<std::vector<uint64_t>> data = dataset_->Fingerprints();
    TROUPE_RETURN_IF_ERROR(Agree(data.status()));
    TROUPE_RETURN_IF_ERROR(session_.OpenCheckpoints(options_));
    TROUPE_RETURN_IF_ERROR(session_.SetCheckpointPlan(
        step_plan(),
        {&job_, dataset_->batches(), *data, session_.FrozenSourceOf(step_plan(), initial)}));
    return session_.Resume(steps_);
  }

  // All ranks have the same metadata and the same characters, and so get the same status.
  absl::Status AdoptNumbering(const Metadata& metadata, const std::string& source) {
    if (options_.renumber()) return absl::OkStatus();
    const absl::StatusOr<Numbering> stored = Numbering::From(metadata);
    TROUPE_RETURN_IF_ERROR(Annotate(stored.status(), source));
    for (const std::string& notice : dataset_->Adopt(*stored, source)) session_.Notify(notice);
    return CheckVocabularies(lookups_, *dataset_);
  }

  absl::Status OpenFiles() {
    const Metadata metadata = dataset_->numbering().ToMetadata();
    if (!options_.save().empty()) {
      TROUPE_ASSIGN_OR_RETURN(
          weights_file_, TensorFile::Open(options_.save(), plan(), plan().variable(), metadata));
    }
    if (!options_.save_average().empty()) {
      TROUPE_RETURN_IF_ERROR(average_file_.emplace(plan()).Open(options_.save_average(), metadata));
    }
    if (options_.outputs().empty()) return absl::OkStatus();
    if (done_ == steps_) {
      session_.Notify("--outputs is not written, because no step is left to run");
      return absl::OkStatus();
    }
    TROUPE_ASSIGN_OR_RETURN(outputs_file_,
                            TensorFile::Open(options_.outputs(), plan(), plan().output()));
    return absl::OkStatus();
  }

  // One that a checkpoint's run did not report is still due when the next run starts.
  bool IsEvaluationDue() const {
    const int64_t every = job_.evaluation().every();
    return every > 0 && done_ % every == 0 && done_ != evaluated_ && done_ < steps_;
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
          Printable(job_.name().empty() ? file_.name : job_.name()), ranks,
          ranks == 1 ? "rank" : "ranks", rank_.device->description(),
          FormatBytes(PeakBytes(plan())));
    }
    absl::StatusOr<std::unique_ptr<Progress>> progress =
        Progress::Open({leads() ? process_.progress : nullptr, &job_, leads() ? &options_ : nullptr,
                        done_, steps_, evaluator_ && (IsEvaluationDue() || done_ == steps_)});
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
      has_updated_ = has_updated_ || std::isfinite(static_cast<float>(verdict.norm));
      const double loss = result.metrics.Find("loss").value_or(0);
      log_.Detail("step ", done_, ": loss ", loss, ", gradient norm ", verdict.norm);
      std::vector<Scalar> reported;
      for (const std::string& name : job_.train().metric())
        reported.push_back({name, result.metrics.Find(absl::StrCat(kJobMetric, name)).value_or(0)});
      progress_->StepEnded(
          done_, loss, job_.train().clip_norm() > 0 ? std::optional(verdict.norm) : std::nullopt,
          reported);
    };
    const auto steps_until = [&](int64_t every) {
      return every > 0 ? every - done_ % every : INT64_MAX;
    };
    if (IsEvaluationDue()) TROUPE_RETURN_IF_ERROR(Evaluate());
    while (done_ < steps_) {
      const int64_t to_checkpoint = steps_until(options_.checkpoint_every());
      const int64_t to_evaluation = steps_until(job_.evaluation().every());
      const int64_t count = std::min({steps_ - done_, to_checkpoint, to_evaluation});
      const StepSettings first = {done_, optimizer_settings_ ? &*optimizer_settings_ : nullptr};
      const absl::Status status = session_.Run(step_plan(), first, count, feed, after_step);
      has_diverged_ = !gradients.ok();
      TROUPE_RETURN_IF_ERROR(gradients);
      TROUPE_RETURN_IF_ERROR(Annotate(status, absl::StrCat("step ", done_ + 1)));
      if (done_ == steps_) break;
      if (IsEvaluationDue()) TROUPE_RETURN_IF_ERROR(Evaluate());
      // The session remembers a failure, and gives it again once --save is written.
      if (count == to_checkpoint && !BeginCheckpoint().ok()) return absl::CancelledError();
    }
    return absl::OkStatus();
  }

  absl::Status Evaluate() {
    const absl::StatusOr<EvaluationResult> result = evaluator_->Run(done_);
    if (!result.ok()) return Annotate(result.status(), "in the held-out data");
    progress_->Evaluated(done_, *result);
    log_.Event("held out after step ", done_, ": loss ", result->loss);
    evaluated_ = done_;
    return absl::OkStatus();
  }

  absl::Status BeginCheckpoint() {
    log_.Event("writing the checkpoint of step ", done_, " to ", options_.checkpoint_dir());
    return session_.BeginCheckpoint(
        {.step = done_, .evaluated = evaluated_ == done_, .keeps_earlier = has_diverged_});
  }

  absl::Status Save() {
    absl::Status status;
    if (has_checkpoints()) {
      status.Update(BeginCheckpoint());
      status.Update(session_.FinishCheckpoint());
      if (status.ok()) log_.Event("the checkpoint of step ", done_, " is published");
    }
    const StateView& state = session_.state(step_plan());
    if (weights_file_) status.Update(weights_file_->Write(rank_, state));
    if (outputs_file_) status.Update(outputs_file_->Write(rank_, state));
    if (average_file_) status.Update(average_file_->Write(rank_, session_, step_plan()));
    return status;
  }

  // Saves the last good step if the ranks still agree, and adds to the failure what was saved.
  absl::Status SaveAfter(const absl::Status& failure) {
    if (session_.is_broken() || !has_updated_) return failure;
    outputs_file_.reset();  // They are those of the step that failed.
    if (has_diverged_) {
      // Such weights may be of no use, so they replace nothing.
      const auto is_new = [&](const std::string& path) {
        std::error_code ignored;
        const bool exists = leads() && std::filesystem::exists(path, ignored);
        return Agree(exists ? absl::AlreadyExistsError(path) : absl::OkStatus()).ok();
      };
      if (!is_new(options_.save())) weights_file_.reset();
      if (!is_new(options_.save_average())) average_file_.reset();
    }
    std::vector<std::string> places;
    if (has_checkpoints()) places.push_back(options_.checkpoint_dir());
    if (weights_file_) places.push_back(options_.save());
    if (average_file_) places.push_back(options_.save_average());
    if (places.empty()) return failure;
    const absl::Status saved = Save();
    session_.Notify(saved.ok() ? absl::StrCat("saved the state after step ", done_, " in ",
                                              absl::StrJoin(places, " and "))
                               : absl::StrCat("could not save the state after step ", done_, ": ",
                                              saved.message()));
    return failure;
  }

  absl::Status ReportUnreadableImages() {
    if (!job_.skip_unreadable_images()) return absl::OkStatus();
    constexpr std::string_view kSeparator("\0", 1);
    TROUPE_ASSIGN_OR_RETURN(
        const std::vector<std::string> of_ranks,
        AllGatherStrings(*rank_.host, absl::StrJoin(dataset_->unreadable_images(), kSeparator)));
    const std::set<std::string> reasons =
        absl::StrSplit(absl::StrJoin(of_ranks, kSeparator), kSeparator, absl::SkipEmpty());
    for (const std::string& reason : reasons) log_.Event("skipped ", reason);
    if (reasons.empty()) return absl::OkStatus();
    session_.Notify(absl::StrCat("skipped ", reasons.size(), " unreadable ",
                                 reasons.size() == 1 ? "image: " : "images, such as ",
                                 *reasons.begin()));
    return absl::OkStatus();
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
  RunLog& log_;

  int64_t steps_ = 0;
  int64_t done_ = 0;           // Of those, in earlier runs too.
  int64_t evaluated_ = 0;      // The latest step whose evaluation has been reported.
  bool has_updated_ = false;   // This run has changed the variables.
  bool has_diverged_ = false;  // It ends because its gradients are not finite.
  std::shared_ptr<Dataset> dataset_;
  std::vector<std::optional<Lookup>> lookups_;
  Evaluation evaluation_;  // Until the evaluator takes it.
  std::optional<OptimizerSettings> optimizer_settings_;
  Session session_;            // After the dataset and the settings, which its threads read.
  std::vector<PlanId> plans_;  // As Compile gives them.
  std::optional<TensorFile> weights_file_;
  std::optional<TensorFile> outputs_file_;
  std::optional<AverageFile> average_file_;
  std::unique_ptr<Progress> progress_;
  std::optional<Evaluator> evaluator_;
};

}  // namespace

std::filesystem::path DataFolder(const JobFile& file, const proto::RunOptions& options) {
  if (!options.data_dir().empty()) return options.data_dir();
  return std::filesystem::path(file.name).parent_path();
}

absl::Status RunRank(const JobFile& file, const proto::RunOptions& options, const Process& process,
                     Transport& host) {
  RunLog log(process, host.rank());
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Rank> rank,
                          Rank::Open(host, process.cuda, options));
  log.DescribeDevice(*rank);
  log.EndPhase("opening the device");
  return RankRun(file, options, process, *rank, log).Run();
}

}  // namespace troupe
