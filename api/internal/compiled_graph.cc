#include "api/internal/compiled_graph.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "api/internal/optimizer_state.h"
#include "comm/host_collectives.h"
#include "job/compile.h"
#include "job/kinds/step.h"
#include "job/lower/lower.h"
#include "job/ops/op_definition.h"
#include "job/ops/registry.h"
#include "job/passes/check_settings.h"

namespace troupe::api {
namespace {

absl::Status CheckRanksAgree(Transport& host, const proto::Job& job) {
  const std::string mine = absl::StrCat(std::hash<std::string>()(job.SerializeAsString()));
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> all, AllGatherStrings(host, mine));
  const auto other =
      std::ranges::find_if(all, [&](const std::string& one) { return one != all[0]; });
  if (other == all.end()) return absl::OkStatus();
  return Refusal("ranks 0 and ", other - all.begin(),
                 " built different jobs; all need the same ops, shapes, settings and seed");
}

// Each micro-batch is split over the ranks anew, so a rank may need any row of the step.
SpecPointer WithAllRows(const TensorSpec& spec) {
  Sbps sbp = spec.layout.sbp;
  std::ranges::replace(sbp, Sbp::Split(0), Sbp::Broadcast());
  return NewSpec(spec.type, spec.location, std::move(sbp));
}

}  // namespace

absl::StatusOr<std::unique_ptr<CompiledGraph>> CompiledGraph::Create(
    Recording recording, const std::vector<SpecPointer>& inputs, const GraphOptions& options,
    Engine& engine, Session& session) {
  std::unique_ptr<CompiledGraph> compiled(new CompiledGraph(engine, session));
  compiled->recording_ = std::move(recording);
  compiled->optimizer_ = options.optimizer;
  if (options.optimizer) compiled->optimizer_revision_ = options.optimizer->state().revision;
  for (const SpecPointer& spec : inputs) {
    const SpecPointer held = options.micro_batches > 1 ? WithAllRows(*spec) : spec;
    compiled->inputs_.push_back({spec, held, engine.ShardOf(*held)});
  }
  TROUPE_RETURN_IF_ERROR(compiled->Compile());
  return compiled;
}

CompiledGraph::~CompiledGraph() {
  if (id_) session_.RemovePlan(*id_);
}

absl::Status CompiledGraph::Compile() {
  Rank& rank = engine_.rank();
  const JobFile& file = recording_.file;
  TROUPE_RETURN_IF_ERROR(CheckRanksAgree(*rank.host, file.job));
  Target target = rank.target;
  target.shares_variables = true;
  TROUPE_ASSIGN_OR_RETURN(const troupe::Graph graph, CompileStep(file, rank.host->size(), target));
  absl::StatusOr<proto::Plan> plan = Lower(graph, file.job, target);
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank.host, plan.status()));
  TROUPE_ASSIGN_OR_RETURN(std::vector<std::byte*> addresses, PlaceState(graph, *plan));
  TROUPE_ASSIGN_OR_RETURN(id_, session_.AddPlanOver(*std::move(plan), std::move(addresses)));
  if (optimizer_) settings_.emplace(file.job);
  return absl::OkStatus();
}

absl::Status CompiledGraph::RefreshSettings() {
  if (!optimizer_ || optimizer_->state().revision == optimizer_revision_) return absl::OkStatus();
  proto::Job& job = recording_.file.job;
  optimizer_->state().Refresh(job, recording_.variables);
  // The ops have not changed, and there may be many.
  proto::Job changed;
  *changed.mutable_train() = job.train();
  *changed.mutable_variable() = job.variable();
  TROUPE_RETURN_IF_ERROR(CheckRanksAgree(*engine_.rank().host, changed));
  TROUPE_RETURN_IF_ERROR(CheckSettings(changed));
  settings_.emplace(changed);
  optimizer_revision_ = optimizer_->state().revision;
  return absl::OkStatus();
}

// The spec differs from the tensor's own where ZeRO stores it in shards.
absl::Status CompiledGraph::Borrow(const Tensor& tensor, const SpecPointer& spec,
                                   const proto::StoredTensor& stored, bool changes,
                                   std::vector<std::byte*>& addresses) {
  TROUPE_RETURN_IF_ERROR(Redistribute(tensor, spec));
  TROUPE_ASSIGN_OR_RETURN(const Data* data, DataOf(tensor));
  borrowed_.push_back({tensor, *data, tensor.requires_grad(), changes});
  if (stored.has_shard()) addresses[stored.shard().buffer()] = data->address();
  return absl::OkStatus();
}

// Gives the address of each of the plan's STATE buffers: the captured tensors, the optimiser's
// moments, and new memory for the outputs.
absl::StatusOr<std::vector<std::byte*>> CompiledGraph::PlaceState(const troupe::Graph& graph,
                                                                  const proto::Plan& plan) {
  const auto spec_of = [&](ValueId value) { return SpecOf(graph, value, recording_.locations); };
  std::vector<std::byte*> addresses(plan.buffer_size());
  const std::vector<int> producers = Producers(graph);
  std::vector<bool> overwritten(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (DefinitionOf(node).storage == OpDefinition::Storage::kInPlace)
      overwritten[node.inputs.back()] = true;
  }
  // A moment's node has the origin of its variable's.
  std::map<int, std::pair<Tensor, size_t>> next_moment;
  for (int index = 0; index < graph.variables.size(); ++index) {
    const Variable& variable = graph.variables[index];
    const auto& [name, tensor] = recording_.variables[variable.job_index];
    const bool changes = variable.trained || overwritten[variable.value];
    if (changes) changed_variables_.emplace_back(name, tensor);
    TROUPE_RETURN_IF_ERROR(
        Borrow(tensor, spec_of(variable.value), plan.variable(index), changes, addresses));
    next_moment[graph.nodes[producers[variable.value]].origin] = {tensor, 0};
  }
  int moments = 0;
  for (const Node& node : graph.nodes) {
    if (!optimizer_ || !node.Is(ops::kOptimizerState)) continue;
    auto& [parameter, index] = next_moment[node.origin];
    const SpecPointer spec = spec_of(node.outputs[0]);
    TROUPE_ASSIGN_OR_RETURN(const Tensor moment,
                            optimizer_->state().Find(parameter)->Moment(index++, spec));
    TROUPE_RETURN_IF_ERROR(Borrow(moment, spec, plan.optimizer_state(moments++), true, addresses));
  }
  for (int index = 0; index < graph.outputs.size(); ++index) {
    TROUPE_ASSIGN_OR_RETURN(outputs_.emplace_back(),
                            engine_.Allocate(spec_of(graph.outputs[index].value)));
    const proto::StoredTensor& stored = plan.output(index);
    if (stored.has_shard()) addresses[stored.shard().buffer()] = outputs_.back().address();
  }
  return addresses;
}

bool CompiledGraph::Takes(const std::vector<SpecPointer>& inputs) const {
  return std::ranges::equal(inputs_, inputs, [](const FedInput& feed, const SpecPointer& input) {
    return feed.written->key == input->key;
  });
}

bool CompiledGraph::IsCurrent() const {
  const absl::StatusOr<Engine*> engine = Context::Current().EngineFor(recording_.locations[0]);
  if (!engine.ok() || *engine != &engine_) return false;
  const bool keeps_average = optimizer_ && optimizer_->state().train.has_average();
  if (keeps_average != recording_.file.job.train().has_average()) return false;
  return std::ranges::all_of(borrowed_, [](const Borrowed& borrowed) {
    return borrowed.tensor.state()->data.memory == borrowed.data.memory &&
           borrowed.tensor.requires_grad() == borrowed.requires_grad;
  });
}

int64_t CompiledGraph::StateVersion() const {
  int64_t total = 0;
  for (const Borrowed& borrowed : borrowed_) total += borrowed.data.memory->version;
  return total;
}

void CompiledGraph::NoteRestored() const {
  for (const Borrowed& borrowed : borrowed_) {
    ++borrowed.data.memory->version;
    borrowed.tensor.state()->init.reset();
  }
}

void CompiledGraph::Read(int input, const Region& region, std::byte* out) const {
  const FedInput& feed = inputs_[input];
  const int64_t size = SizeOf(feed.held->type.dtype);
  Region within = region;
  for (size_t axis = 0; axis < within.start.size(); ++axis) {
    within.start[axis] -= feed.region.start[axis];
  }
  ForEachRun(feed.region.shape, within, [&](int64_t first, int64_t count) {
    out = std::copy_n(feed.elements + first * size, count * size, out);
  });
}

absl::StatusOr<CompiledGraph::Result> CompiledGraph::Run(const Tensors& inputs, int64_t step) {
  TROUPE_RETURN_IF_ERROR(RefreshSettings());
  const NoGrad untaped;
  Tensors held;
  for (size_t index = 0; index < inputs.size(); ++index) {
    FedInput& feed = inputs_[index];
    TROUPE_ASSIGN_OR_RETURN(Tensor input, Convert(inputs[index], *feed.held));
    // A plan loads its inputs on the host.
    if (feed.held->location.is_cuda()) input = input.to_local().to(Device::cpu());
    TROUPE_ASSIGN_OR_RETURN(const Data* data, DataOf(held.emplace_back(std::move(input))));
    feed.elements = data->address();
  }
  TROUPE_RETURN_IF_ERROR(engine_.stream().Synchronize());
  for (const Borrowed& borrowed : borrowed_) {
    if (borrowed.changes) ++borrowed.data.memory->version;
  }
  const auto feed = [this](int input, int64_t /*step*/, Region& region, void* out) {
    Read(input, region, static_cast<std::byte*>(out));
    return absl::OkStatus();
  };
  const StepSettings settings = {step, settings_ ? &*settings_ : nullptr};
  TROUPE_ASSIGN_OR_RETURN(const StepResult ended, session_.Step(id(), settings, feed));
  // By the end of its first step, a plan has taken all the slow paths that it will.
  if (!std::exchange(has_run_, true)) TROUPE_RETURN_IF_ERROR(session_.ReportNotices());
  Result result;
  TROUPE_ASSIGN_OR_RETURN(result.outputs, Outputs(ended.metrics));
  if (ended.gradients) result.gradient_norm = ended.gradients->norm;
  return result;
}

absl::StatusOr<Tensors> CompiledGraph::Outputs(const Metrics& metrics) const {
  Tensors results;
  for (const std::string& name : recording_.outputs) {
    if (recording_.loss != nullptr && results.empty()) {
      const auto loss = static_cast<float>(*metrics.Find("loss"));
      TROUPE_ASSIGN_OR_RETURN(results.emplace_back(), FromHost(recording_.loss, &loss));
      continue;
    }
    const auto& names = recording_.file.job.output();
    // A copy, because the next call overwrites the plan's.
    const Data& output = outputs_[std::ranges::find(names, name) - names.begin()];
    TROUPE_ASSIGN_OR_RETURN(results.emplace_back(), Reinterpret(NewTensor(output), output.spec));
  }
  return results;
}

}  // namespace troupe::api
