// Initial values and files. Tensors stand in as a plan's variables, so that the runtime's own code
// draws, reads and writes them.

#include "api/state_dict.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "api/internal/context.h"
#include "api/internal/op.h"
#include "api/internal/state.h"
#include "comm/host_collectives.h"
#include "runtime/session/initialize.h"
#include "runtime/session/tensor_file.h"

namespace troupe::api {
namespace {

struct Entry {
  Tensor tensor;
  std::vector<std::string> names;
  Data data;  // What is read or written in the tensor's name.
};

// A plan that has the entries as its variables, and nothing else.
struct Variables {
  proto::Plan plan;
  std::vector<std::byte*> addresses;

  StateView view() const { return {&plan, addresses}; }
};

Variables AsVariables(const Engine& engine, const std::vector<Entry>& entries) {
  troupe::Graph graph;
  for (const Entry& entry : entries) {
    AddVariable(graph, *entry.data.spec, entry.names[0]);
    graph.variables.back().names = entry.names;
  }
  proto::Plan plan = engine.Lower(graph, engine.rank().index());
  std::vector<std::byte*> addresses(plan.buffer_size());
  for (int index = 0; index < entries.size(); ++index) {
    const proto::StoredTensor& variable = plan.variable(index);
    if (variable.has_shard()) addresses[variable.shard().buffer()] = entries[index].data.address();
  }
  return {std::move(plan), std::move(addresses)};
}

// One for each distinct tensor.
absl::StatusOr<std::vector<Entry>> EntriesOf(const StateDict& tensors) {
  if (Context::Current().recorder != nullptr) return Refusal("cannot be part of a graph");
  std::vector<Entry> entries;
  std::unordered_map<const TensorState*, size_t> places;
  std::set<std::string_view> names;
  for (const auto& [name, tensor] : tensors) {
    TROUPE_RETURN_IF_ERROR(Annotate(tensor.status(), absl::StrCat("'", name, "'")));
    if (!names.insert(name).second) return Refusal("'", name, "' is listed twice");
    const Location& first = SpecOf(tensors[0].second).location;
    if (!SpecOf(tensor).location.SharesEngineWith(first)) {
      return Refusal("'", tensors[0].first, "' is ", first.description(), ", but '", name, "' is ",
                     SpecOf(tensor).location.description());
    }
    const auto [place, added] = places.emplace(tensor.state().get(), entries.size());
    if (added) entries.push_back({tensor});
    entries[place->second].names.push_back(name);
  }
  return entries;
}

absl::StatusOr<Engine*> EngineOf(const std::vector<Entry>& entries) {
  absl::StatusOr<Engine*> engine = Context::Current().EngineFor(Location());
  for (const Entry& entry : entries) {
    engine = Context::Current().EngineFor(SpecOf(entry.tensor).location);
    if (!engine.ok()) break;
  }
  return engine;
}

// The name that a graph would give its variable.
std::string NameForDraws(const Tensor& tensor) {
  if (const std::shared_ptr<ModuleState> owner = tensor.state()->owner.lock()) {
    for (const auto& [name, member] : owner->Root().Tensors(true)) {
      if (member.is(tensor)) return name;
    }
  }
  return SpecOf(tensor).location.is_global() ? "randn" : "local randn";
}

absl::Status Initialize(const Tensor& tensor) {
  TensorState& state = *tensor.state();
  const std::scoped_lock lock(state.deferred_mutex);
  if (!state.deferred) return absl::OkStatus();
  Context& context = Context::Current();
  const Location& location = state.data.spec->location;
  Generator& generator = context.GeneratorFor(location);
  TROUPE_ASSIGN_OR_RETURN(Engine* const engine, context.EngineFor(location));
  TROUPE_ASSIGN_OR_RETURN(const Data data, engine->Allocate(state.data.spec));
  const Init init = state.init.value_or(Init());
  const std::string name = init.is_normal ? generator.tensors.Take(NameForDraws(tensor)) : "";
  Variables variables = AsVariables(*engine, {{tensor, {name}, data}});
  proto::Init& written = *variables.plan.mutable_variable(0)->mutable_init();
  init.is_normal ? written.mutable_normal()->set_std(init.value) : written.set_constant(init.value);
  TROUPE_RETURN_IF_ERROR(
      InitializeVariables(variables.view(), {generator.seed}, engine->stream()).status());
  state.data.memory = data.memory;
  state.deferred = false;
  return absl::OkStatus();
}

absl::Status Save(const StateDict& tensors, const std::string& path) {
  TROUPE_ASSIGN_OR_RETURN(std::vector<Entry> entries, EntriesOf(tensors));
  TROUPE_ASSIGN_OR_RETURN(Engine* const engine, EngineOf(entries));
  const NoGrad untaped;
  for (Entry& entry : entries) {
    TROUPE_ASSIGN_OR_RETURN(const Tensor summed,
                            Convert(entry.tensor, *WithoutPartial(SpecOf(entry.tensor))));
    TROUPE_ASSIGN_OR_RETURN(const Data* data, DataOf(summed));
    entry.data = *data;
  }
  const Variables variables = AsVariables(*engine, entries);
  absl::StatusOr<TensorFile> file =
      TensorFile::Open(path, variables.plan, variables.plan.variable());
  TROUPE_RETURN_IF_ERROR(AgreeOn(*engine->rank().host, file.status()));
  return file->Write(engine->rank(), variables.view());
}

// Leaves the entries that the file has, with their values in new memory.
absl::Status Read(Engine& engine, const std::string& path, bool strict,
                  std::vector<Entry>& entries) {
  TROUPE_ASSIGN_OR_RETURN(const auto file, SafetensorsReader::Open(path));
  const auto is_missing = [&](const Entry& entry) {
    return std::ranges::none_of(entry.names,
                                [&](const std::string& name) { return file->FindShape(name); });
  };
  if (const auto missing = std::ranges::find_if(entries, is_missing);
      strict && missing != entries.end()) {
    return Refusal(path, " lacks '", missing->names[0], "'");
  }
  std::erase_if(entries, is_missing);
  for (Entry& entry : entries) {
    TROUPE_ASSIGN_OR_RETURN(entry.data, engine.Allocate(WithoutPartial(SpecOf(entry.tensor))));
  }
  const Variables variables = AsVariables(engine, entries);
  TROUPE_ASSIGN_OR_RETURN(
      const std::string unused,
      InitializeVariables(variables.view(), {.file = file.get()}, engine.stream()));
  return strict && !unused.empty() ? Refusal(unused) : absl::OkStatus();
}

absl::Status Load(const StateDict& tensors, const std::string& path, bool strict) {
  TROUPE_ASSIGN_OR_RETURN(std::vector<Entry> entries, EntriesOf(tensors));
  TROUPE_ASSIGN_OR_RETURN(Engine* const engine, EngineOf(entries));
  for (const Entry& entry : entries) {
    if (!entry.tensor.state()->deferred) TROUPE_RETURN_IF_ERROR(DataOf(entry.tensor).status());
  }
  TROUPE_RETURN_IF_ERROR(AgreeOn(*engine->rank().host, Read(*engine, path, strict, entries)));
  for (Entry& entry : entries) {
    TensorState& state = *entry.tensor.state();
    if (state.deferred) {
      state.data.memory = entry.data.memory;
      state.init.reset();
      state.deferred = false;
    } else {
      TROUPE_RETURN_IF_ERROR(entry.tensor.assign(NewTensor(std::move(entry.data))));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<const Data*> DataOf(const Tensor& tensor) {
  TROUPE_RETURN_IF_ERROR(tensor.status());
  const TensorState& state = *tensor.state();
  if (state.deferred) TROUPE_RETURN_IF_ERROR(Initialize(tensor));
  if (state.data.memory == nullptr) {
    return Refusal(
        "'", state.name, "' is a lazy tensor, which has no value",
        state.recorder.expired() ? ", and its build has ended" : " while its graph is built",
        "; return it from the graph's build");
  }
  if (!state.data.spec->location.is_global()) return &state.data;
  const Memory& memory = *state.data.memory;
  const Transport& world = Context::Current().world();
  if (memory.rank == world.rank() && memory.ranks == world.size()) return &state.data;
  return Refusal("the tensor holds the shard of rank ", memory.rank, " of ", memory.ranks,
                 ", but this thread is rank ", world.rank(), " of ", world.size());
}

absl::Status save(const StateDict& tensors, const std::string& path) {
  return Annotate(Save(tensors, path), "save");
}

absl::Status load(const StateDict& tensors, const std::string& path, bool strict) {
  return Annotate(Load(tensors, path, strict), "load");
}

}  // namespace troupe::api
