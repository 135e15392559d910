#include "api/internal/tensor_spec.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_join.h"
#include "api/launch.h"
#include "job/kinds/step.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/passes/import_layouts.h"

namespace troupe::api {
namespace {

std::string NameOf(std::string_view device, const std::vector<int>& ranks, const Shape& mesh) {
  return absl::StrCat(device, "[", absl::StrJoin(ranks, ", "), "]",
                      mesh.size() > 1 ? " as " + ToString(mesh) : "");
}

// Goes through the job's own checks, and fills in a size of -1.
absl::StatusOr<Shape> ResolveMesh(std::string_view device, const std::vector<int>& ranks,
                                  const Shape& mesh) {
  constexpr int kMostRanks = 1 << 20;
  const std::string name = NameOf(device, ranks, mesh);
  if (ranks.empty() || std::ranges::min(ranks) < 0 || std::ranges::max(ranks) >= kMostRanks) {
    return Refusal("placement '", name, "' needs one or more ranks, from 0 to ", kMostRanks - 1);
  }
  if (device.empty()) return Refusal("placement '", name, "' needs a device: \"cpu\" or \"cuda\"");
  JobFile file{.name = "Placement"};
  proto::Placement& written = *file.job.add_placement();
  written.set_name(name);
  written.set_device(device);
  written.mutable_ranks()->Assign(ranks.begin(), ranks.end());
  written.mutable_mesh()->Assign(mesh.begin(), mesh.end());
  troupe::Graph graph;
  TROUPE_RETURN_IF_ERROR(PlacementTable::Import(file, std::ranges::max(ranks) + 1, graph).status());
  return graph.placements[0]->mesh();
}

// Records are never changed or removed, so which placements were made before affects nothing.
const PlacementRecord* Intern(const PlacementRecord& record) {
  struct Table {
    std::mutex mutex;
    std::map<std::string, PlacementRecord> records;
  };
  static absl::NoDestructor<Table> table;
  std::string key = absl::StrCat(record.mesh.name(), record.status.message());
  const std::scoped_lock lock(table->mutex);
  return &table->records.try_emplace(std::move(key), record).first->second;
}

template <typename T>
const T& Empty() {
  static const absl::NoDestructor<T> kEmpty;
  return *kEmpty;
}

}  // namespace

std::string Device::name() const { return is_cuda_ ? absl::StrCat("cuda:", index_) : "cpu"; }

Placement::Placement(std::string_view device, const std::vector<int>& ranks, const Shape& mesh) {
  const absl::StatusOr<Shape> resolved = ResolveMesh(device, ranks, mesh);
  record_ =
      Intern({resolved.status(), device == "cuda",
              resolved.ok() ? troupe::Placement(NameOf(device, ranks, *resolved), ranks, *resolved)
                            : troupe::Placement(NameOf(device, ranks, mesh), {0}, {1})});
}

Placement Placement::all(std::string_view device, const Shape& mesh) {
  std::vector<int> ranks(world_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return {device, ranks, mesh};
}

const absl::Status& Placement::status() const { return record_->status; }
bool Placement::is_cuda() const { return record_->is_cuda; }
const std::string& Placement::name() const { return record_->mesh.name(); }

const std::vector<int>& Placement::ranks() const {
  return status().ok() ? record_->mesh.ranks() : Empty<std::vector<int>>();
}

const Shape& Placement::mesh() const {
  return status().ok() ? record_->mesh.mesh() : Empty<Shape>();
}

bool Placement::contains(int rank) const {
  return status().ok() && rank >= 0 && record_->mesh.Contains(rank);
}

absl::StatusOr<Location> Location::From(const TensorOptions& options) {
  if (options.device && options.placement) {
    return Refusal("give a device or a placement, not both ", options.device->name(), " and ",
                   options.placement->name());
  }
  if (!options.placement) {
    if (!options.sbp.empty()) return Refusal("sbp \"", options.sbp, "\" needs a placement");
    return Location(options.device.value_or(Device::cpu()));
  }
  TROUPE_RETURN_IF_ERROR(options.placement->status());
  return Location(*options.placement);
}

const troupe::Placement* Location::mesh() const {
  static const Placement kAlone("cpu", {0});
  return &placement_.value_or(kAlone).record().mesh;
}

std::string Location::description() const {
  return placement_ ? "global on " + placement_->name() : "local on " + device_.name();
}

bool Location::SharesEngineWith(const Location& other) const {
  return is_global() && other.is_global() ? is_cuda() == other.is_cuda() : *this == other;
}

void Location::AppendTo(std::string& key) const {
  AppendBytes(key, placement_ ? reinterpret_cast<uintptr_t>(&placement_->record()) : 0);
  AppendBytes(key, device_.is_cuda() ? device_.index() : -1);
}

void AppendSbp(std::string& key, std::span<const Sbp> sbp) {
  AppendBytes(key, static_cast<uint8_t>(sbp.size()));
  for (const Sbp& entry : sbp) {
    AppendBytes(key, entry.kind);
    if (!entry.is_split()) continue;
    AppendBytes(key, entry.axis);
    AppendBytes(key, entry.unit);
  }
}

SpecPointer NewSpec(TensorType type, const Location& location, Sbps sbp) {
  TensorSpec spec{std::move(type), location, {location.mesh(), std::move(sbp)}};
  AppendBytes(spec.key, spec.type.dtype);
  AppendBytes(spec.key, static_cast<uint8_t>(spec.type.shape.size()));
  for (const int64_t size : spec.type.shape) AppendBytes(spec.key, size);
  location.AppendTo(spec.key);
  AppendSbp(spec.key, spec.layout.sbp);
  return std::make_shared<const TensorSpec>(std::move(spec));
}

absl::StatusOr<SpecPointer> ParseSpec(TensorType type, const Location& location,
                                      std::string_view sbp) {
  if (location.is_global()) TROUPE_RETURN_IF_ERROR(location.placement()->status());
  TROUPE_RETURN_IF_ERROR(CheckType(type));
  TROUPE_ASSIGN_OR_RETURN(Layout layout, ImportLayout(sbp, location.mesh(), type, true));
  return NewSpec(std::move(type), location, std::move(layout.sbp));
}

SpecPointer WithoutPartial(const TensorSpec& spec) {
  return NewSpec(spec.type, spec.location, troupe::WithoutPartial(spec.layout).sbp);
}

SpecPointer Writable(const TensorSpec& spec) {
  Sbps sbp = troupe::WithoutPartial(spec.layout).sbp;
  for (Sbp& entry : sbp) entry.unit = 1;
  return NewSpec(spec.type, spec.location, std::move(sbp));
}

SpecPointer SpecOf(const troupe::Graph& graph, ValueId value, std::span<const Location> locations) {
  const Layout& layout = graph.layout(value);
  const auto location = std::ranges::find_if(locations, [&](const Location& known) {
    return known.mesh()->ranks() == layout.placement->ranks() &&
           known.mesh()->mesh() == layout.placement->mesh();
  });
  return NewSpec(graph.type(value), *location, layout.sbp);
}

ValueId AddVariable(troupe::Graph& graph, const TensorSpec& spec, std::string name) {
  if (graph.origins.empty()) graph.origins.emplace_back();
  Builder builder(graph, Builder::Context());
  const ValueId value = builder.Placed(builder.Emit(ops::kVariable({spec.type})), spec.layout);
  graph.values[value].name = name;
  graph.variables.push_back({.names = {std::move(name)}, .value = value});
  return value;
}

}  // namespace troupe::api
