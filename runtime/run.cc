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
#include "job/plan.h"
#include "runtime/evaluator.h"
#include "runtime/first_values.h"
#include "runtime/preflight.h"
#include "runtime/progress.h"
#include "runtime/tensor_file.h"

namespace troupe {
namespace {

// Work that only this rank does goes through Agree, so that one rank's refusal stops them all.
class RankRun {
 public:
  RankRun(const JobFile& file, const proto::RunOptions& options, const Process& process, Rank& rank)
      : file_(file), job_(file.job), options_(options), process_(process), rank_(rank) {}

  absl::Status Run() {
    Notify(rank_.notice);
    TROUPE_RETURN_IF_ERROR(Agree(Compile()));
    TROUPE_RETURN_IF_ERROR(
        CheckRanksAgree(*rank_.host, job_, options_, *dataset_, rank_.device->kind()));
    TROUPE_ASSIGN_OR_RETURN(arena_, Arena::Allocate(rank_, plans_));
    const absl::StatusOr<std::string> notice = SetFirstValues(
        plan(), job_.seed(), options_.load(), arena_, *rank_.streams[proto::Actor::COMPUTE]);
    TROUPE_RETURN_IF_ERROR(Agree(notice.status()));
    Notify(*notice);
    TROUPE_RETURN_IF_ERROR(Agree(OpenFiles()));
    if (!options_.trace().empty()) trace_.emplace(plan());
    TROUPE_RETURN_IF_ERROR(Start());

    Progress progress(leads() ? process_.progress : nullptr, steps_);
    const bool has_metrics = leads() && !options_.metrics().empty();
    TROUPE_RETURN_IF_ERROR(
        Agree(has_metrics ? progress.OpenMetrics(options_.metrics()) : absl::OkStatus()));
    TROUPE_RETURN_IF_ERROR(Train(progress));
    // The weights are safe before anything else can fail.
    absl::Status status = WriteTensors();
    if (status.ok() && evaluator_) status = Evaluate(steps_, progress);
    if (trace_) status.Update(WriteTrace());
    status.Update(Agree(progress.Finish()));
    return status;
  }

 private:
  bool leads() const { return rank_.index() == 0; }
  const proto::Plan& plan() const { return plans_[0]; }
  absl::Status Agree(const absl::Status& mine) const { return AgreeOn(*rank_.host, mine); }

  void Notify(const std::string& notice) const {
    if (leads()) process_.Notify(notice);
  }

  absl::Status Compile() {
    const Target target{rank_.index(), rank_.device->kind(), rank_.threads,
                        options_.one_op_per_actor()};
    TROUPE_ASSIGN_OR_RETURN(const Graph graph, CompileStep(file_, rank_.host->size()));
    TROUPE_ASSIGN_OR_RETURN(plans_.emplace_back(), Lower(graph, job_, target));
    TROUPE_ASSIGN_OR_RETURN(steps_, StepsToRun(file_, options_));
    TROUPE_ASSIGN_OR_RETURN(dataset_, Dataset::Open(job_, DataFolder(file_, options_)));
    TROUPE_RETURN_IF_ERROR(CheckVocabularies(graph, job_, *dataset_));
    if (!job_.has_evaluation()) return absl::OkStatus();
    TROUPE_ASSIGN_OR_RETURN(const int64_t batch, EvaluationBatch(file_));
    evaluation_parts_ = Evaluator::PartsOf(dataset_->held_out_rows(), batch);
    for (const Evaluator::Part& part : evaluation_parts_) {
      TROUPE_ASSIGN_OR_RETURN(const Graph evaluation, CompileEvaluation(file_, graph, part.batch));
      TROUPE_ASSIGN_OR_RETURN(plans_.emplace_back(), Lower(evaluation, job_, target));
    }
    return absl::OkStatus();
  }

  absl::Status OpenFiles() {
    if (!options_.save().empty()) {
      TROUPE_ASSIGN_OR_RETURN(tensor_files_.emplace_back(),
                              TensorFile::Open(options_.save(), plan(), plan().variable()));
    }
    if (!options_.outputs().empty()) {
      TROUPE_ASSIGN_OR_RETURN(tensor_files_.emplace_back(),
                              TensorFile::Open(options_.outputs(), plan(), plan().output()));
    }
    if (leads() && !options_.trace().empty()) {
      TROUPE_ASSIGN_OR_RETURN(trace_file_, AtomicFile::Create(options_.trace()));
    }
    return absl::OkStatus();
  }

  absl::Status Start() {
    const auto read = [this](int input, int64_t step, Region& region, void* out) {
      return dataset_->ReadTraining(input, step, region, out);
    };
    TROUPE_ASSIGN_OR_RETURN(
        executor_, Executor::Create({&plan(), &rank_, &arena_, read, trace_ ? &*trace_ : nullptr,
                                     process_.before_firing}));
    if (job_.has_evaluation()) {
      TROUPE_ASSIGN_OR_RETURN(
          evaluator_, Evaluator::Create(evaluation_parts_, std::span(plans_).subspan(1), *dataset_,
                                        rank_, arena_));
    }
    if (leads() && process_.progress != nullptr) {
      const int ranks = rank_.host->size();
      *process_.progress << absl::StrFormat(
          "%s on %d %s (%s), %s planned on rank 0\n",
          job_.name().empty() ? file_.name : job_.name(), ranks, ranks == 1 ? "rank" : "ranks",
          rank_.device->description(), FormatBytes(PeakBytes(plan())));
    }
    return absl::OkStatus();
  }

  absl::Status Train(Progress& progress) {
    const int64_t every = job_.evaluation().every() > 0 ? job_.evaluation().every() : steps_;
    int64_t done = 0;
    while (done < steps_) {
      if (done > 0) TROUPE_RETURN_IF_ERROR(Evaluate(done, progress));
      const absl::Status status = executor_->Run(std::min(every, steps_ - done), [&](int64_t step) {
        done = step + 1;
        if (!job_.has_train()) return;
        std::optional<double> norm;
        if (executor_->HasMetric("squared_norm"))
          norm = std::sqrt(executor_->Metric("squared_norm"));
        progress.StepEnded(done, executor_->Metric("loss"), norm);
      });
      TROUPE_RETURN_IF_ERROR(Annotate(status, absl::StrCat("step ", done + 1)));
    }
    return absl::OkStatus();
  }

  absl::Status Evaluate(int64_t step, Progress& progress) {
    const absl::StatusOr<EvaluationResult> result = evaluator_->Run();
    if (!result.ok()) return Annotate(result.status(), "in the held-out data");
    progress.Evaluated(step, *result);
    return absl::OkStatus();
  }

  absl::Status WriteTensors() {
    absl::Status status;
    for (TensorFile& file : tensor_files_) status.Update(file.Write(rank_, arena_));
    return status;
  }

  absl::Status WriteTrace() {
    if (trace_->truncated()) Notify("the trace is full, and lacks the later steps");
    return Agree(trace_->Write(*rank_.host, trace_file_.get()));
  }

  const JobFile& file_;
  const proto::Job& job_;
  const proto::RunOptions& options_;
  const Process& process_;
  Rank& rank_;

  int64_t steps_ = 0;
  std::vector<proto::Plan> plans_;  // The step's, then one for each part of the evaluation.
  std::unique_ptr<Dataset> dataset_;
  std::vector<Evaluator::Part> evaluation_parts_;
  Arena arena_;
  std::vector<TensorFile> tensor_files_;
  std::unique_ptr<AtomicFile> trace_file_;
  std::optional<Trace> trace_;
  std::unique_ptr<Executor> executor_;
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
