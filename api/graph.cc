#include "api/graph.h"

#include <algorithm>
#include <list>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "api/internal/compiled_graph.h"
#include "api/internal/optimizer_state.h"
#include "google/protobuf/text_format.h"
#include "job/passes/import.h"

namespace troupe::api {

class Graph::Implementation {
 public:
  Implementation(GraphOptions options, size_t inputs, Build build)
      : options_(std::move(options)), input_count_(inputs), build_(std::move(build)) {}

  absl::StatusOr<Tensors> Run(const Tensors& inputs) {
    TROUPE_RETURN_IF_ERROR(CheckCall(inputs.size(), "the call has"));
    std::vector<FormPointer> forms;
    for (const Tensor& input : inputs) {
      TROUPE_RETURN_IF_ERROR(
          Annotate(DataOf(input).status(), absl::StrCat("input ", forms.size())));
      forms.push_back(Writable(FormOf(input)));
    }
    TROUPE_ASSIGN_OR_RETURN(CompiledGraph* const plan, PlanFor(forms));
    int64_t& step = options_.optimizer ? options_.optimizer->state().steps : calls_;
    TROUPE_ASSIGN_OR_RETURN(Tensors outputs, plan->Run(inputs, step));
    ++step;
    if (options_.optimizer) Context::Current().GeneratorFor(plan->recording().sites[0]).NextStep();
    return outputs;
  }

  absl::StatusOr<Recording> Latest() {
    if (!plans_.empty() && plans_.front()->IsCurrent()) return plans_.front()->recording();
    std::vector<FormPointer> forms = latest_inputs_;
    if (forms.empty()) {
      TROUPE_RETURN_IF_ERROR(
          CheckCall(options_.inputs.size(), "it has not been called, and its options declare"));
      for (const Input& input : options_.inputs) {
        TROUPE_ASSIGN_OR_RETURN(const Site site, Site::From(input.options));
        const absl::StatusOr<FormPointer> form =
            ParseForm({input.options.dtype, input.shape}, site, input.options.sbp);
        TROUPE_RETURN_IF_ERROR(Annotate(form.status(), absl::StrCat("input '", input.name, "'")));
        forms.push_back(*form);
      }
    }
    TROUPE_RETURN_IF_ERROR(CheckCall(forms.size(), "it has"));
    TROUPE_ASSIGN_OR_RETURN(Recording recording, Recorder::Build(options_, forms, build_));
    int ranks = 1;
    for (const Site& site : recording.sites) {
      ranks = std::max(ranks, std::ranges::max(site.mesh()->ranks()) + 1);
    }
    TROUPE_RETURN_IF_ERROR(Import(recording.file, {.ranks = ranks}).status());
    return recording;
  }

  // The compiler's own refusals already start with the name.
  template <typename T>
  absl::StatusOr<T> Named(absl::StatusOr<T> result) const {
    if (result.ok() || result.status().message().starts_with(options_.name + ": ")) return result;
    return Annotate(result.status(), options_.name);
  }

 private:
  absl::Status CheckCall(size_t inputs, std::string_view source) const {
    if (Context::Current().recorder != nullptr) {
      return Refusal("a graph cannot be used in a build; call the code that it records");
    }
    if (inputs != input_count_) {
      return Refusal("build takes ", input_count_, input_count_ == 1 ? " input" : " inputs",
                     ", but ", source, " ", inputs);
    }
    if (options_.optimizer) return options_.optimizer->state().status;
    if (options_.micro_batches == 1 && options_.zero == 0) return absl::OkStatus();
    return Refusal("micro_batches and zero need an optimiser");
  }

  absl::StatusOr<CompiledGraph*> PlanFor(const std::vector<FormPointer>& inputs) {
    // Each has an arena and threads.
    constexpr size_t kMostPlans = 8;
    const auto found =
        std::ranges::find_if(plans_, [&](auto& plan) { return plan->Takes(inputs); });
    if (found != plans_.end() && (*found)->IsCurrent()) {
      plans_.splice(plans_.begin(), plans_, found);
    } else {
      plans_.remove_if([](const auto& plan) { return !plan->IsCurrent(); });
      TROUPE_ASSIGN_OR_RETURN(Recording recording, Recorder::Build(options_, inputs, build_));
      TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<CompiledGraph> plan,
                              CompiledGraph::Create(std::move(recording), inputs, options_));
      plans_.push_front(std::move(plan));
      if (plans_.size() > kMostPlans) plans_.pop_back();
    }
    latest_inputs_ = inputs;
    return plans_.front().get();
  }

  const GraphOptions options_;
  const size_t input_count_;
  const Build build_;
  std::list<std::unique_ptr<CompiledGraph>> plans_;  // The latest first.
  std::vector<FormPointer> latest_inputs_;
  int64_t calls_ = 0;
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

Tensor Graph::First(const absl::StatusOr<Tensors>& outputs) {
  return outputs.ok() ? outputs->front() : Failed(outputs.status());
}

absl::StatusOr<proto::Job> Graph::job() {
  TROUPE_ASSIGN_OR_RETURN(Recording recording, implementation_->Named(implementation_->Latest()));
  return std::move(recording.file.job);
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
