#include "api/graph.h"

#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "api/internal/compiled_graph.h"
#include "api/internal/optimizer_state.h"
#include "google/protobuf/text_format.h"
#include "job/passes/check_settings.h"
#include "job/passes/import.h"

namespace troupe::api {

class Graph::Implementation {
 public:
  Implementation(GraphOptions options, size_t inputs, Build build)
      : options_(std::move(options)), input_count_(inputs), build_(std::move(build)) {}

  absl::StatusOr<Tensors> Run(const Tensors& inputs) {
    TROUPE_RETURN_IF_ERROR(CheckCall(inputs.size(), "the call has"));
    TROUPE_ASSIGN_OR_RETURN(const std::vector<SpecPointer> specs, SpecsOf(inputs));
    TROUPE_ASSIGN_OR_RETURN(CompiledGraph* const plan, PlanFor(specs));
    latest_inputs_ = specs;
    int64_t& step = options_.optimizer ? options_.optimizer->state().steps : calls_;
    if (trace_) TROUPE_RETURN_IF_ERROR(TraceCall(*plan, step));
    TROUPE_ASSIGN_OR_RETURN(CompiledGraph::Result result, plan->Run(inputs, step));
    ++step;
    gradient_norm_ = result.gradient_norm;
    if (options_.optimizer)
      Context::Current().GeneratorFor(plan->recording().locations[0]).NextStep();
    if (IsCheckpointDue(step)) TROUPE_RETURN_IF_ERROR(BeginCheckpoint());
    return std::move(result.outputs);
  }

  std::optional<double> gradient_norm() const { return gradient_norm_; }

  absl::StatusOr<int64_t> Resume(const CheckpointOptions& options, const Tensors& inputs) {
    TROUPE_RETURN_IF_ERROR(CheckCall(inputs.size(), "resume has"));
    if (!options_.optimizer) return Refusal("checkpoints need an optimiser");
    if (options.dir.empty() || options.every < 0 || options.keep < 1) {
      return Refusal("checkpoints need a `dir`, an `every` of 0 or more and a `keep` of 1 or more");
    }
    checkpoints_.reset();
    TROUPE_ASSIGN_OR_RETURN(const std::vector<SpecPointer> specs, SpecsOf(inputs));
    TROUPE_ASSIGN_OR_RETURN(CompiledGraph* const plan, PlanFor(specs));
    latest_inputs_ = specs;
    proto::RunOptions flags;
    flags.set_checkpoint_dir(options.dir);
    flags.set_checkpoint_every(options.every);
    flags.set_checkpoint_keep(options.keep);
    Session& session = plan->session();
    TROUPE_RETURN_IF_ERROR(session.OpenCheckpoints(flags));
    TROUPE_RETURN_IF_ERROR(SetCheckpointPlan(*plan));
    TROUPE_ASSIGN_OR_RETURN(const std::optional<Resumption> restored, session.Resume(INT64_MAX));
    int64_t& steps = options_.optimizer->state().steps;
    if (restored) {
      plan->NoteRestored();
      Generator& generator = Context::Current().GeneratorFor(plan->recording().locations[0]);
      generator.step = steps = restored->step;
      generator.ops = {};
    }
    Checkpoints checkpoints{&session, specs, options.every, steps};
    for (const auto& [name, tensor] : plan->recording().variables) {
      checkpoints.variables.insert(tensor.state());
    }
    if (restored) checkpoints.stored_version = plan->StateVersion();
    for (const auto& other : plans_) TROUPE_RETURN_IF_ERROR(checkpoints.CheckCovers(*other));
    checkpoints_ = std::move(checkpoints);
    return steps;
  }

  absl::Status Checkpoint() {
    TROUPE_RETURN_IF_ERROR(CheckCall(input_count_, "it has"));
    if (!checkpoints_) return Refusal("checkpoint needs a folder; call resume first");
    TROUPE_RETURN_IF_ERROR(BeginCheckpoint());
    return checkpoints_->session->FinishCheckpoint();
  }

  absl::Status StartTrace(const TraceOptions& options) {
    if (trace_) return Refusal("a trace has been started already; call finish_trace first");
    if (options.path.empty()) return Refusal("a trace needs a path");
    trace_ = {options};
    return absl::OkStatus();
  }

  absl::Status FinishTrace() {
    const std::optional<Tracing> trace = std::exchange(trace_, std::nullopt);
    if (!trace) return Refusal("no trace has been started");
    if (trace->session == nullptr) return Refusal("the trace is empty: there has been no call");
    if (trace->other_calls > 0) {
      trace->session->Notify(absl::StrCat("the trace lacks ", trace->other_calls,
                                          " of the calls, which ran another plan than the first"));
    }
    return trace->session->FinishTrace(absl::OkStatus());
  }

  absl::StatusOr<Recording> Latest() {
    for (const auto& plan : plans_) {
      if (!plan->Takes(latest_inputs_) || !plan->IsCurrent()) continue;
      Recording recording = plan->recording();
      if (options_.optimizer) {
        options_.optimizer->state().Refresh(recording.file.job, recording.variables);
        TROUPE_RETURN_IF_ERROR(CheckSettings(recording.file.job));
      }
      return recording;
    }
    std::vector<SpecPointer> specs = latest_inputs_;
    if (specs.empty()) {
      TROUPE_RETURN_IF_ERROR(
          CheckCall(options_.inputs.size(), "it has not been called, and its options declare"));
      for (const Input& input : options_.inputs) {
        TROUPE_ASSIGN_OR_RETURN(const Location location, Location::From(input.options));
        const absl::StatusOr<SpecPointer> spec =
            ParseSpec({input.options.dtype, input.shape}, location, input.options.sbp);
        TROUPE_RETURN_IF_ERROR(Annotate(spec.status(), absl::StrCat("input '", input.name, "'")));
        specs.push_back(*spec);
      }
    }
    TROUPE_RETURN_IF_ERROR(CheckCall(specs.size(), "it has"));
    TROUPE_ASSIGN_OR_RETURN(Recording recording, Recorder::Build(options_, specs, build_));
    int ranks = 1;
    for (const Location& location : recording.locations) {
      ranks = std::max(ranks, std::ranges::max(location.mesh()->ranks()) + 1);
    }
    TROUPE_RETURN_IF_ERROR(Import(recording.file, {.ranks = ranks}).status());
    return recording;
  }

  // The compiler's own refusals already start with the name.
  absl::Status Named(const absl::Status& status) const {
    if (status.ok() || status.message().starts_with(options_.name + ": ")) return status;
    return Annotate(status, options_.name);
  }
  template <typename T>
  absl::StatusOr<T> Named(absl::StatusOr<T> result) const {
    if (result.ok()) return result;
    return Named(result.status());
  }

 private:
  struct EngineSession {
    std::shared_ptr<Engine> engine;
    std::unique_ptr<Session> session;
  };

  // Checkpoints always hold the state of the plan for the inputs that `resume` was given, so that
  // what is in them does not depend on the shape of the last batch.
  struct Checkpoints {
    Session* session = nullptr;
    std::vector<SpecPointer> inputs;
    int64_t every = 0;
    int64_t step = 0;  // Of the last checkpoint, or at which they started.
    // The version of the state that the checkpoint of that step has, if there is one.
    std::optional<int64_t> stored_version;
    std::set<std::shared_ptr<TensorState>> variables;

    absl::Status CheckCovers(const CompiledGraph& plan) const {
      for (const auto& [name, tensor] : plan.changed_variables()) {
        if (variables.contains(tensor.state())) continue;
        return Refusal("checkpoints would lack '", name,
                       "', which the build for the inputs of resume does not read");
      }
      return absl::OkStatus();
    }
  };

  struct Tracing {
    TraceOptions options;
    Session* session = nullptr;  // Null until the first call.
    PlanId plan{};
    int64_t other_calls = 0;
  };

  static absl::StatusOr<std::vector<SpecPointer>> SpecsOf(const Tensors& inputs) {
    std::vector<SpecPointer> specs;
    for (const Tensor& input : inputs) {
      TROUPE_RETURN_IF_ERROR(
          Annotate(DataOf(input).status(), absl::StrCat("input ", specs.size())));
      specs.push_back(Writable(SpecOf(input)));
    }
    return specs;
  }

  absl::Status CheckCall(size_t inputs, std::string_view source) const {
    if (Context::Current().recorder != nullptr) {
      return Refusal("a graph cannot be used in a build; call the code that it records");
    }
    if (inputs != input_count_) {
      return Refusal("build takes ", input_count_, input_count_ == 1 ? " input" : " inputs",
                     ", but ", source, " ", inputs);
    }
    if (options_.most_skipped_steps < 0) return Refusal("most_skipped_steps must be 0 or more");
    if (options_.optimizer) return options_.optimizer->state().status;
    if (options_.micro_batches == 1 && options_.zero == 0) return absl::OkStatus();
    return Refusal("micro_batches and zero need an optimiser");
  }

  absl::StatusOr<CompiledGraph*> PlanFor(const std::vector<SpecPointer>& inputs) {
    // Each has kernels and threads of its own.
    constexpr size_t kMostPlans = 8;
    const auto found =
        std::ranges::find_if(plans_, [&](auto& plan) { return plan->Takes(inputs); });
    if (found != plans_.end() && (*found)->IsCurrent()) {
      plans_.splice(plans_.begin(), plans_, found);
    } else {
      plans_.remove_if([](const auto& plan) { return !plan->IsCurrent(); });
      TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<CompiledGraph> plan, Compile(inputs));
      plans_.push_front(std::move(plan));
      if (plans_.size() > kMostPlans) plans_.pop_back();
    }
    return plans_.front().get();
  }

  absl::StatusOr<std::unique_ptr<CompiledGraph>> Compile(const std::vector<SpecPointer>& inputs) {
    TROUPE_ASSIGN_OR_RETURN(Recording recording, Recorder::Build(options_, inputs, build_));
    Engine* engine = nullptr;  // All locations have the same, but each must lie within the launch.
    for (const Location& location : recording.locations) {
      TROUPE_ASSIGN_OR_RETURN(engine, Context::Current().EngineFor(location));
    }
    TROUPE_ASSIGN_OR_RETURN(
        std::unique_ptr<CompiledGraph> plan,
        CompiledGraph::Create(std::move(recording), inputs, options_, *engine, SessionOn(*engine)));
    if (checkpoints_) TROUPE_RETURN_IF_ERROR(checkpoints_->CheckCovers(*plan));
    return plan;
  }

  Session& SessionOn(Engine& engine) {
    EngineSession& entry = sessions_[&engine];
    if (entry.session == nullptr) {
      entry.engine = engine.shared_from_this();
      entry.session = std::make_unique<Session>(
          Session::Setup{.rank = &engine.rank(),
                         .notify = options_.notify ? options_.notify : Notifier(PrintNotice),
                         .skipped_steps = {options_.most_skipped_steps, "most_skipped_steps"}});
    }
    return *entry.session;
  }

  // A graph has no data set, so each batch counts as an epoch.
  static absl::Status SetCheckpointPlan(const CompiledGraph& plan) {
    return plan.session().SetCheckpointPlan(plan.id(), {&plan.recording().file.job});
  }

  // Eager steps count too, so a call may come some steps after a multiple of the period.
  bool IsCheckpointDue(int64_t step) const {
    if (!checkpoints_ || checkpoints_->every == 0) return false;
    return step / checkpoints_->every != checkpoints_->step / checkpoints_->every;
  }

  absl::Status BeginCheckpoint() {
    TROUPE_ASSIGN_OR_RETURN(const CompiledGraph* plan, PlanFor(checkpoints_->inputs));
    Session& session = plan->session();
    if (&session != checkpoints_->session) {
      return Refusal("the graph has moved to another device or launch; call resume again");
    }
    const int64_t step = options_.optimizer->state().steps;
    const int64_t version = plan->StateVersion();
    if (step == checkpoints_->step && checkpoints_->stored_version.value_or(version) != version) {
      return Refusal("step ", step, " has a checkpoint already, and a tensor has changed since; ",
                     "make a step first, or use save");
    }
    TROUPE_RETURN_IF_ERROR(SetCheckpointPlan(*plan));
    TROUPE_RETURN_IF_ERROR(session.BeginCheckpoint({step}));
    checkpoints_->step = step;
    checkpoints_->stored_version = version;
    return absl::OkStatus();
  }

  absl::Status TraceCall(const CompiledGraph& plan, int64_t step) {
    if (trace_->session != nullptr) {
      if (trace_->session != &plan.session() || trace_->plan != plan.id()) ++trace_->other_calls;
      return absl::OkStatus();
    }
    proto::RunOptions flags;
    flags.set_trace(trace_->options.path);
    flags.set_trace_ops(trace_->options.ops);
    if (absl::Status status = plan.session().StartTrace(plan.id(), flags, step); !status.ok()) {
      trace_.reset();  // So that the next call can run.
      return status;
    }
    trace_->session = &plan.session();
    trace_->plan = plan.id();
    return absl::OkStatus();
  }

  const GraphOptions options_;
  const size_t input_count_;
  const Build build_;
  // There is only one, unless calls have inputs on different devices or in different launches.
  std::map<const Engine*, EngineSession> sessions_;
  std::list<std::unique_ptr<CompiledGraph>> plans_;  // The latest first.
  std::vector<SpecPointer> latest_inputs_;
  int64_t calls_ = 0;
  std::optional<double> gradient_norm_;
  std::optional<Checkpoints> checkpoints_;
  std::optional<Tracing> trace_;
};

Graph::Graph(GraphOptions options, size_t inputs, Build build)
    : implementation_(
          std::make_unique<Implementation>(std::move(options), inputs, std::move(build))) {}
Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

absl::StatusOr<Tensors> Graph::run(const Tensors& inputs) {
  return implementation_->Named(implementation_->Run(inputs));
}

std::optional<double> Graph::gradient_norm() const { return implementation_->gradient_norm(); }

absl::StatusOr<int64_t> Graph::resume(const CheckpointOptions& options, const Tensors& inputs) {
  return implementation_->Named(implementation_->Resume(options, inputs));
}

absl::Status Graph::checkpoint() { return implementation_->Named(implementation_->Checkpoint()); }

absl::Status Graph::start_trace(const TraceOptions& options) {
  return implementation_->Named(implementation_->StartTrace(options));
}

absl::Status Graph::finish_trace() {
  return implementation_->Named(implementation_->FinishTrace());
}

Tensor Graph::First(const absl::StatusOr<Tensors>& outputs) {
  return outputs.ok() ? outputs->front() : Failed(outputs.status());
}

absl::StatusOr<proto::Job> Graph::job() {
  TROUPE_ASSIGN_OR_RETURN(Recording recording, implementation_->Named(implementation_->Latest()));
  proto::Job& job = recording.file.job;
  // An exported job shares no optimiser state with eager code, so it may take the default.
  if (job.has_train() && job.train().zero() == 0) job.mutable_train()->clear_zero();
  return std::move(job);
}

absl::StatusOr<std::string> Graph::job_text() {
  TROUPE_ASSIGN_OR_RETURN(const proto::Job written, job());
  google::protobuf::TextFormat::Printer printer;
  printer.SetUseShortRepeatedPrimitives(true);
  std::string text;
  if (!printer.PrintToString(written, &text)) return absl::InternalError("cannot print the job");
  // A line for each op and variable, since refusals name lines.
  std::string lines;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    if (!lines.empty()) lines += line.starts_with(' ') || line == "}" ? ' ' : '\n';
    lines += absl::StripLeadingAsciiWhitespace(line);
  }
  return lines + '\n';
}

absl::StatusOr<StateDict> Graph::state_dict() {
  TROUPE_ASSIGN_OR_RETURN(Recording recording, implementation_->Named(implementation_->Latest()));
  return std::move(recording.variables);
}

}  // namespace troupe::api
