#include "api/internal/form.h"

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

absl::StatusOr<Site> Site::From(const TensorOptions& options) {
  if (options.device && options.placement) {
    return Refusal("give a device or a placement, not both ", options.device->name(), " and ",
                   options.placement->name());
  }
  if (!options.placement) {
    if (!options.sbp.empty()) return Refusal("sbp \"", options.sbp, "\" needs a placement");
    return Site(options.device.value_or(Device::cpu()));
  }
  TROUPE_RETURN_IF_ERROR(options.placement->status());
  return Site(*options.placement);
}

const troupe::Placement* Site::mesh() const {
  static const Placement kAlone("cpu", {0});
  return &placement_.value_or(kAlone).record().mesh;
}

std::string Site::description() const {
  return placement_ ? "global on " + placement_->name() : "local on " + device_.name();
}

bool Site::SharesEngineWith(const Site& other) const {
  return is_global() && other.is_global() ? is_cuda() == other.is_cuda() : *this == other;
}

void Site::AppendTo(std::string& key) const {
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

FormPointer NewForm(TensorType type, const Site& site, std::vector<Sbp> sbp) {
  Form form{std::move(type), site, {site.mesh(), std::move(sbp)}};
  AppendBytes(form.key, form.type.dtype);
  AppendBytes(form.key, static_cast<uint8_t>(form.type.shape.size()));
  for (const int64_t size : form.type.shape) AppendBytes(form.key, size);
  site.AppendTo(form.key);
  AppendSbp(form.key, form.layout.sbp);
  return std::make_shared<const Form>(std::move(form));
}

absl::StatusOr<FormPointer> ParseForm(TensorType type, const Site& site, std::string_view sbp) {
  if (site.is_global()) TROUPE_RETURN_IF_ERROR(site.placement()->status());
  TROUPE_RETURN_IF_ERROR(CheckType(type));
  TROUPE_ASSIGN_OR_RETURN(Layout layout, ImportLayout(sbp, site.mesh(), type, true));
  return NewForm(std::move(type), site, std::move(layout.sbp));
}

FormPointer WithoutPartial(const Form& form) {
  return NewForm(form.type, form.site, troupe::WithoutPartial(form.layout).sbp);
}

FormPointer Writable(const Form& form) {
  std::vector<Sbp> sbp = troupe::WithoutPartial(form.layout).sbp;
  for (Sbp& entry : sbp) entry.unit = 1;
  return NewForm(form.type, form.site, std::move(sbp));
}

FormPointer FormOf(const troupe::Graph& graph, ValueId value, std::span<const Site> sites) {
  const Layout& layout = graph.layout(value);
  const auto site = std::ranges::find_if(sites, [&](const Site& known) {
    return known.mesh()->ranks() == layout.placement->ranks() &&
           known.mesh()->mesh() == layout.placement->mesh();
  });
  return NewForm(graph.type(value), *site, layout.sbp);
}

ValueId AddVariable(troupe::Graph& graph, const Form& form, std::string name) {
  if (graph.origins.empty()) graph.origins.emplace_back();
  Builder builder(graph, Builder::Context());
  const ValueId value = builder.Placed(builder.Emit(ops::kVariable({form.type})), form.layout);
  graph.values[value].name = name;
  graph.variables.push_back({.names = {std::move(name)}, .value = value});
  return value;
}

}  // namespace troupe::api
