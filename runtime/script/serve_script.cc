#include "runtime/script/serve_script.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "base/utf8.h"
#include "comm/host_collectives.h"
#include "job/optimizers/settings.h"
#include "job/optimizers/state_names.h"
#include "job/passes/check_settings.h"
#include "runtime/drivers/preflight.h"
#include "runtime/drivers/run_log.h"
#include "runtime/script/checkpoints.h"
#include "runtime/script/transfer.h"

namespace troupe {
namespace {

using Clock = std::chrono::steady_clock;
using Request = proto::ScriptRequest;
using Tensors = google::protobuf::RepeatedPtrField<proto::StoredTensor>;

constexpr int kDefaultMostSkippedSteps = 10;

const proto::StoredTensor* Named(const Tensors& tensors, const std::string& name) {
  const auto found =
      std::ranges::find_if(tensors, [&](const auto& tensor) { return tensor.name(0) == name; });
  return found == tensors.end() ? nullptr : &*found;
}

// One rank's side of the conversation. An error that leaves the ranks in agreement goes into the
// reply, and only a broken session ends it.
class ScriptRank {
 public:
  ScriptRank(const ChooseStrategy& choose, const proto::RunOptions& options, const Process& process,
             Rank& rank, RunLog& log)
      : choose_(choose),
        options_(options),
        process_(process),
        rank_(rank),
        log_(log),
        checkpoints_(options, rank) {
    NewSession();
  }

  absl::Status Serve(ScriptLine& line) {
    for (;;) {
      const Clock::time_point idle_since = Clock::now();
      absl::StatusOr<std::optional<ScriptMessage>> message = line.Next(process_.stop);
      if (!message.ok() || !*message) return Leave(message.status());
      waited_ = Clock::now() - idle_since;
      reply_.Clear();
      reply_bytes_.clear();
      const absl::Status status = Answer(**message);
      if (is_broken_ || session_->is_broken()) {
        session_->FinishTrace(status).IgnoreError();
        return status;
      }
      reply_.set_error(PrintableLines(status.message()));
      reply_.set_refused(absl::IsInvalidArgument(status));
      reply_.set_steps(std::max(reply_.steps(), steps_));
      line.Reply(reply_, reply_bytes_);
      reply_bytes_.shrink_to_fit();
    }
  }

 private:
  Transport& host() const { return *rank_.host; }

  void NewSession() {
    plans_.reset();
    const int limit = options_.most_skipped_steps();
    session_.emplace(Session::Setup{
        .rank = &rank_,
        .notify =
            [this](const std::string& notice) {
              if (notices_.insert(notice).second) process_.Notify(notice);
            },
        .skipped_steps = {limit > 0 ? limit : kDefaultMostSkippedSteps, "most_skipped_steps"},
        .before_firing = process_.before_firing,
        .log = [this](const std::string& notice) { log_.Event("note: ", notice); }});
  }

  absl::Status Answer(const ScriptMessage& message) {
    const Request& request = message.request;
    const absl::StatusOr<Payload> payload = memory_.Open(host(), message);
    if (request.has_hello()) return Hello(request.hello(), payload);
    TROUPE_RETURN_IF_ERROR(payload.status());
    if (request.has_script_state()) script_state_ = request.script_state();
    if (request.has_define()) return Define(request.define());
    if (request.has_allocate()) return Allocate(request);
    if (!plans_) return Refusal("the ranks have no variables yet");
    if (request.has_write()) return AgreeOn(host(), Write(request, *payload));
    if (request.has_run()) return Run(request, *payload);
    if (request.has_read()) return Read(request);
    if (request.has_checkpoint()) return Checkpoint(request.checkpoint());
    TROUPE_ASSIGN_OR_RETURN(steps_, checkpoints_.Restore(*session_, *plans_));
    return session_->ReportNotices();
  }

  absl::Status Hello(const Request::Hello& hello, const absl::StatusOr<Payload>& payload) {
    std::string seen(hello.proof().size(), '\0');
    const bool reads = payload.ok() && payload->ReadBytes(0, std::ssize(seen), seen.data()).ok();
    reply_.set_shares_memory(
        AgreeOn(host(), reads && seen == hello.proof() ? absl::OkStatus() : absl::NotFoundError(""))
            .ok());
    log_.Event("a script has called, and its batches come ",
               reply_.shares_memory() ? "through shared memory" : "over TCP");
    return checkpoints_.Peek(*session_, hello.resume_from(), reply_);
  }

  absl::Status Define(const Request::Define& define) {
    TROUPE_ASSIGN_OR_RETURN(JobFile file, ParseJob(define.job(), "job"));
    if (file.job.input().empty()) return Refusal("a script's job needs an input");
    programs_[define.program()] = {{std::move(file.job), std::move(file.name)}, define.trains()};
    return absl::OkStatus();
  }

  absl::StatusOr<PlanId> PlanFor(int64_t program, const Request& request) {
    const auto found = programs_.find(program);
    if (found == programs_.end() || found->second.file.job.input_size() != request.tensor_size())
      return Refusal("the request fits no program");
    PlanCache::Key key = {.program = program, .average = request.run().average()};
    for (int input = 0; input < request.tensor_size(); ++input) {
      const proto::ScriptTensor& tensor = request.tensor(input);
      if (tensor.shape().empty() || tensor.shape(0) < 1 ||
          tensor.dtype() != found->second.file.job.input(input).dtype()) {
        return Refusal("'", tensor.name(), "' has no rows, or is not of its input's dtype");
      }
      key.shapes.push_back(BoxOf(tensor).shape);
    }
    const Clock::time_point start = Clock::now();
    const int64_t earlier = plans_->compilations();
    TROUPE_ASSIGN_OR_RETURN(const PlanId id, plans_->Get(key));
    TROUPE_RETURN_IF_ERROR(session_->Prepare(id));
    if (plans_->compilations() == earlier) return id;
    log_.DescribePlan(session_->plan(id), rank_);
    if (earlier > 0) compiling_ += Clock::now() - start;
    constexpr int64_t kFewCompilations = 12;
    if (earlier >= kFewCompilations && compiling_ > running_) {
      session_->Notify(
          "the batches' shapes change so often that compiling plans takes longer than the steps. "
          "Pad them to fewer lengths, as a collator's pad_to_multiple_of=64 does");
    }
    TROUPE_RETURN_IF_ERROR(session_->ReportNotices());
    return id;
  }

  absl::Status Allocate(const Request& request) {
    if (has_stepped_) return Refusal("the variables are in use");
    NewSession();
    plans_.emplace(programs_, *session_, rank_, choose_);
    const absl::Status status = [&] {
      TROUPE_ASSIGN_OR_RETURN(const PlanId id, PlanFor(request.allocate(), request));
      const auto weights = OpenWeights(options_.load());
      TROUPE_RETURN_IF_ERROR(AgreeOn(host(), weights.status()));
      TROUPE_RETURN_IF_ERROR(CheckSameWeights(host(), weights->get()));
      // A variable that the script writes as well then takes that value.
      const FrozenSource source = session_->FrozenSourceOf(id, {.file = weights->get()});
      return AgreeOn(host(), source.initialize(source.loaded));
    }();
    if (!status.ok()) plans_.reset();
    return status;
  }

  absl::Status Write(const Request& request, const Payload& payload) {
    const StateView& state = session_->state(plans_->state_plan());
    for (const proto::ScriptTensor& sent : request.tensor()) {
      const proto::StoredTensor* variable = Named(state.plan->variable(), sent.name());
      if (variable == nullptr) return Refusal("there is no variable '", sent.name(), "'");
      TROUPE_RETURN_IF_ERROR(WriteRows(rank_, state, *variable, sent, payload));
    }
    return absl::OkStatus();
  }

  absl::Status Read(const Request& request) {
    const StateView& state = session_->state(plans_->state_plan());
    ShardCollector shards(rank_);
    for (const proto::ScriptTensor& wanted : request.tensor()) {
      const proto::StoredTensor* tensor =
          request.read().average()
              ? Named(state.plan->optimizer_state(), StateName(wanted.name(), kAverage))
              : nullptr;
      if (tensor == nullptr) tensor = Named(state.plan->variable(), wanted.name());
      if (tensor == nullptr || tensor->shape_size() != wanted.shape_size())
        return Refusal("there is no variable '", wanted.name(), "' of that shape");
      shards.Add(state, *tensor, wanted.name(), BoxOf(wanted));
    }
    TROUPE_ASSIGN_OR_RETURN(reply_bytes_, std::move(shards).Gather(reply_));
    return absl::OkStatus();
  }

  absl::Status Run(const Request& request, const Payload& payload) {
    TROUPE_ASSIGN_OR_RETURN(const PlanId id, PlanFor(request.run().program(), request));
    ScriptProgram& program = programs_.at(request.run().program());
    proto::Job& job = program.file.job;
    std::optional<OptimizerSettings> settings;
    if (program.trains) {
      // The program keeps the settings that it was defined with, which decide its plans' state.
      auto present = request.run().group();
      job.mutable_train()->mutable_group()->Swap(&present);
      const absl::Status checked = CheckSettings(job);
      if (checked.ok()) settings.emplace(job);
      job.mutable_train()->mutable_group()->Swap(&present);
      TROUPE_RETURN_IF_ERROR(checked);
      TROUPE_RETURN_IF_ERROR(StartTraceIfDue(id));
      session_->NoteWaitForBatch(id, steps_, waited_);
    }
    const auto feed = [&](int input, int64_t /*step*/, Region& region, void* out) {
      return payload.Read(request.tensor(input), region, out);
    };
    const Clock::time_point start = Clock::now();
    const absl::StatusOr<StepResult> result =
        session_->Step(id, {steps_, settings ? &*settings : nullptr}, feed);
    running_ += Clock::now() - start;
    is_broken_ = !session_->is_prepared(id);
    TROUPE_RETURN_IF_ERROR(result.status());
    return program.trains ? Report(id, job, *result) : SendOutputs(id);
  }

  absl::Status Report(PlanId id, const proto::Job& job, const StepResult& result) {
    ++steps_;
    has_stepped_ = true;
    reply_.add_metric(result.metrics.Find("loss").value_or(0));
    for (const std::string& name : job.train().metric())
      reply_.add_metric(result.metrics.Find(absl::StrCat(kJobMetric, name)).value_or(0));
    reply_.set_gradient_norm(result.gradients ? result.gradients->norm : 0);
    reply_.set_micro_batches(session_->plan(id).micro_batches());
    log_.Detail("step ", steps_, ": loss ", reply_.metric(0));
    if (steps_ == window_.last) TROUPE_RETURN_IF_ERROR(session_->FinishTrace(absl::OkStatus()));
    const int64_t every = options_.checkpoint_every();
    return every > 0 && steps_ % every == 0 ? Checkpoint({}) : absl::OkStatus();
  }

  absl::Status SendOutputs(PlanId id) {
    ShardCollector shards(rank_);
    for (const proto::StoredTensor& output : session_->plan(id).output()) {
      shards.Add(session_->state(id), output, output.name(0),
                 Region::Whole({output.shape().begin(), output.shape().end()}));
    }
    TROUPE_ASSIGN_OR_RETURN(reply_bytes_, std::move(shards).Gather(reply_));
    return absl::OkStatus();
  }

  // A trace is of one plan, which is that of its window's first step.
  absl::Status StartTraceIfDue(PlanId id) {
    if (options_.trace().empty()) return absl::OkStatus();
    TROUPE_ASSIGN_OR_RETURN(window_, TraceWindowOf(options_));
    if (steps_ + 1 < window_.first || steps_ >= window_.last) return absl::OkStatus();
    if (traced_) {
      if (traced_ != id)
        session_->Notify("the trace leaves out the steps of other shapes than its first");
      return absl::OkStatus();
    }
    traced_ = id;
    plans_->Pin(id);
    return session_->StartTrace(id, options_, steps_);
  }

  absl::Status Checkpoint(const Request::Checkpoint& request) {
    if (request.folder().empty() && !checkpoints_.has_folder())
      return Refusal("a checkpoint needs a checkpoint_dir");
    // Without a step, the folder's newest checkpoint, or none, already says all.
    if (!has_stepped_ && request.folder().empty()) return absl::OkStatus();
    log_.Event("writing the checkpoint of step ", steps_);
    TROUPE_RETURN_IF_ERROR(checkpoints_.Write(*session_, *plans_, request.folder(),
                                              {.step = steps_, .script_state = script_state_}));
    return request.wait() ? session_->FinishCheckpoint() : absl::OkStatus();
  }

  absl::Status Leave(absl::Status status) {
    log_.Event("leaving after step ", steps_);
    if (checkpoints_.has_folder() && has_stepped_) status.Update(Checkpoint({}));
    status.Update(session_->FinishCheckpoint());
    status.Update(session_->FinishTrace(status));
    TROUPE_RETURN_IF_ERROR(status);
    const bool stops = process_.stop != nullptr && *process_.stop;
    return AgreeOn(host(), stops ? absl::CancelledError(absl::StrCat("stopped after step ", steps_))
                                 : absl::OkStatus());
  }

  const ChooseStrategy& choose_;
  const proto::RunOptions& options_;
  const Process& process_;
  Rank& rank_;
  RunLog& log_;

  std::set<std::string> notices_;  // That were given.
  ScriptMemory memory_;
  ScriptPrograms programs_;
  std::optional<Session> session_;
  std::optional<PlanCache> plans_;  // Set while the session has variables.
  ScriptCheckpoints checkpoints_;

  int64_t steps_ = 0;  // That are done, in earlier runs too.
  bool has_stepped_ = false;
  bool is_broken_ = false;
  std::string script_state_;
  TraceWindow window_ = {.last = 0};
  std::optional<PlanId> traced_;
  Clock::duration waited_{};  // For the present request.
  Clock::duration compiling_{};
  Clock::duration running_{};
  proto::ScriptReply reply_;
  std::string reply_bytes_;
};

}  // namespace

absl::Status ServeScript(const Invitation& invitation, const ChooseStrategy& choose,
                         const proto::RunOptions& options, const Process& process,
                         Transport& host) {
  RunLog log(process, host.rank());
  TROUPE_RETURN_IF_ERROR(TraceWindowOf(options).status());
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Rank> rank,
                          Rank::Open(host, process.cuda, options));
  log.DescribeDevice(*rank);
  TROUPE_ASSIGN_OR_RETURN(ScriptLine line, ScriptLine::Open(host, invitation, process.progress));
  return ScriptRank(choose, options, process, *rank, log).Serve(line);
}

}  // namespace troupe
