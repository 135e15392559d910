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
FormPointer WithAllRows(const Form& form) {
  std::vector<Sbp> sbp = form.layout.sbp;
  std::ranges::replace(sbp, Sbp::Split(0), Sbp::Broadcast());
  return NewForm(form.type, form.site, std::move(sbp));
}

}  // namespace

absl::StatusOr<std::unique_ptr<CompiledGraph>> CompiledGraph::Create(
    Recording recording, const std::vector<FormPointer>& inputs, const GraphOptions& options) {
  auto compiled = std::make_unique<CompiledGraph>();
  compiled->recording_ = std::move(recording);
  compiled->optimizer_ = options.optimizer;
  if (options.optimizer) compiled->optimizer_revision_ = options.optimizer->state().revision;
  for (const Site& site : compiled->recording_.sites) {
    TROUPE_ASSIGN_OR_RETURN(Engine* const engine, Context::Current().EngineFor(site));
    compiled->engine_ = engine->shared_from_this();
  }
  for (const FormPointer& form : inputs) {
    const FormPointer held = options.micro_batches > 1 ? WithAllRows(*form) : form;
    compiled->feeds_.push_back({form, held, compiled->engine_->ShardOf(*held)});
  }
  TROUPE_RETURN_IF_ERROR(compiled->Compile());
  return compiled;
}

absl::Status CompiledGraph::Compile() {
  Rank& rank = engine_->rank();
  const JobFile& file = recording_.file;
  TROUPE_RETURN_IF_ERROR(CheckRanksAgree(*rank.host, file.job));
  const Target& target = rank.target;
  TROUPE_ASSIGN_OR_RETURN(const troupe::Graph graph, CompileStep(file, rank.host->size(), target));
  absl::StatusOr<proto::Plan> plan = Lower(graph, file.job, target);
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank.host, plan.status()));
  plan_ = *std::move(plan);
  return Bind(graph);
}

// The form differs from the tensor's own where ZeRO stores it in shards.
absl::Status CompiledGraph::Lend(const Tensor& tensor, const FormPointer& form,
                                 const proto::StoredTensor& stored, bool changes,
                                 std::vector<std::byte*>& addresses) {
  TROUPE_RETURN_IF_ERROR(Reform(tensor, form));
  TROUPE_ASSIGN_OR_RETURN(const Data* data, DataOf(tensor));
  lent_.push_back({tensor, *data, tensor.requires_grad(), changes});
  if (stored.has_shard()) addresses[stored.shard().buffer()] = data->address();
  return absl::OkStatus();
}

absl::Status CompiledGraph::Bind(const troupe::Graph& graph) {
  const auto form_of = [&](ValueId value) { return FormOf(graph, value, recording_.sites); };
  std::vector<std::byte*> addresses(plan_.buffer_size());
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
    const Tensor& tensor = recording_.variables[variable.job_index].second;
    TROUPE_RETURN_IF_ERROR(Lend(tensor, form_of(variable.value), plan_.variable(index),
                                variable.trained || overwritten[variable.value], addresses));
    next_moment[graph.nodes[producers[variable.value]].origin] = {tensor, 0};
  }
  int moments = 0;
  for (const Node& node : graph.nodes) {
    if (!optimizer_ || !node.Is(ops::kOptimizerState)) continue;
    auto& [parameter, index] = next_moment[node.origin];
    const FormPointer form = form_of(node.outputs[0]);
    TROUPE_ASSIGN_OR_RETURN(const Tensor moment,
                            optimizer_->state().Find(parameter)->Moment(index++, form));
    TROUPE_RETURN_IF_ERROR(Lend(moment, form, plan_.optimizer_state(moments++), true, addresses));
  }
  for (int index = 0; index < graph.outputs.size(); ++index) {
    TROUPE_ASSIGN_OR_RETURN(outputs_.emplace_back(),
                            engine_->Allocate(form_of(graph.outputs[index].value)));
    const proto::StoredTensor& stored = plan_.output(index);
    if (stored.has_shard()) addresses[stored.shard().buffer()] = outputs_.back().address();
  }
  TROUPE_ASSIGN_OR_RETURN(arena_,
                          Arena::AllocateAround(engine_->rank(), plan_, std::move(addresses)));
  return absl::OkStatus();
}

bool CompiledGraph::Takes(const std::vector<FormPointer>& inputs) const {
  return std::ranges::equal(feeds_, inputs, [](const Feed& feed, const FormPointer& input) {
    return feed.written->key == input->key;
  });
}

bool CompiledGraph::IsCurrent() const {
  const absl::StatusOr<Engine*> engine = Context::Current().EngineFor(recording_.sites[0]);
  if (!engine.ok() || *engine != engine_.get()) return false;
  if (optimizer_ && optimizer_->state().revision != optimizer_revision_) return false;
  return std::ranges::all_of(lent_, [](const Lent& lent) {
    return lent.tensor.state()->data.memory == lent.data.memory &&
           lent.tensor.requires_grad() == lent.requires_grad;
  });
}

void CompiledGraph::Read(int input, const Region& region, std::byte* out) const {
  const Feed& feed = feeds_[input];
  const int64_t size = SizeOf(feed.held->type.dtype);
  Region within = region;
  for (size_t axis = 0; axis < within.start.size(); ++axis) {
    within.start[axis] -= feed.region.start[axis];
  }
  ForEachRun(feed.region.shape, within, [&](int64_t first, int64_t count) {
    out = std::copy_n(feed.elements + first * size, count * size, out);
  });
}

absl::StatusOr<Tensors> CompiledGraph::Run(const Tensors& inputs, int64_t step) {
  const NoGrad untaped;
  Tensors held;
  for (size_t index = 0; index < inputs.size(); ++index) {
    Feed& feed = feeds_[index];
    TROUPE_ASSIGN_OR_RETURN(Tensor input, Convert(inputs[index], *feed.held));
    // A plan loads its inputs on the host.
    if (feed.held->site.is_cuda()) input = input.to_local().to(Device::cpu());
    TROUPE_ASSIGN_OR_RETURN(const Data* data, DataOf(held.emplace_back(std::move(input))));
    feed.elements = data->address();
  }
  TROUPE_RETURN_IF_ERROR(engine_->stream().Synchronize());
  // An executor counts steps itself, so one that others have stepped past starts anew.
  if (executor_ == nullptr || step != next_step_) {
    const auto read = [this](int input, int64_t /*step*/, Region& region, void* out) {
      Read(input, region, static_cast<std::byte*>(out));
      return absl::OkStatus();
    };
    executor_ = nullptr;
    TROUPE_ASSIGN_OR_RETURN(executor_, Executor::Create({.plan = &plan_,
                                                         .rank = &engine_->rank(),
                                                         .arena = &arena_,
                                                         .read = read,
                                                         .first_step = step}));
  }
  for (const Lent& lent : lent_) {
    if (lent.changes) ++lent.data.memory->version;
  }
  if (absl::Status status = executor_->Run(1, [](int64_t /*step*/) {}); !status.ok()) {
    executor_ = nullptr;  // It would repeat its fault.
    return status;
  }
  next_step_ = step + 1;
  return Outputs();
}

absl::StatusOr<Tensors> CompiledGraph::Outputs() const {
  Tensors results;
  for (const std::string& name : recording_.outputs) {
    if (recording_.loss != nullptr && results.empty()) {
      const auto loss = static_cast<float>(executor_->Metric("loss"));
      TROUPE_ASSIGN_OR_RETURN(results.emplace_back(), FromHost(recording_.loss, &loss));
      continue;
    }
    const auto& names = recording_.file.job.output();
    // A copy, because the next call overwrites the plan's.
    const Data& output = outputs_[std::ranges::find(names, name) - names.begin()];
    TROUPE_ASSIGN_OR_RETURN(results.emplace_back(), Reinterpret(NewTensor(output), output.form));
  }
  return results;
}

}  // namespace troupe::api
