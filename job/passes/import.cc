#include "job/passes/import.h"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "base/nearest.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/step.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/passes/check_settings.h"
#include "job/passes/import_layouts.h"
#include "job/passes/import_ops.h"

namespace troupe {
namespace {

template <typename Message>
TensorType TypeOf(const Message& message) {
  return {static_cast<DType>(message.dtype()), {message.shape().begin(), message.shape().end()}};
}

// The usual cause is a Windows path, in which the notation has read \t or \n as an escape.
absl::Status CheckFileNames(const proto::Input& input) {
  for (const auto* names : {&input.file(), &input.evaluation_file()}) {
    for (const std::string& name : *names) {
      if (std::ranges::none_of(name, absl::ascii_iscntrl)) continue;
      return Refusal("the file name \"", absl::Utf8SafeCEscape(name),
                     "\" has a control character; write / between folders");
    }
  }
  return absl::OkStatus();
}

// Later passes add up sizes in 64 bits, with those of gradients and optimiser state.
absl::Status CheckTotalBytes(const Graph& graph) {
  double bytes = 0;
  for (const Value& value : graph.values) bytes += static_cast<double>(value.type.bytes());
  if (bytes <= 0x1p56) return absl::OkStatus();
  return Refusal("the job's tensors add up to more than 2^56 bytes");
}

bool HasPartial(const Layout& layout) { return layout != WithoutPartial(layout); }

class Importer {
 public:
  Importer(const JobFile& file, const ImportOptions& options)
      : file_(file),
        job_(file.job),
        options_(options),
        training_(job_.has_train() && !options.evaluation_rows && !options.forward_only) {}

  absl::StatusOr<Graph> Run() && {
    if (job_.op().empty() && job_.variable().empty() && job_.input().empty()) {
      return Refusal(file_.name, ": the job is empty");
    }
    if (job_.has_train() && job_.train().loss().empty() && !options_.forward_only)
      return Refusal(file_.name, ": train: needs a loss");
    TROUPE_RETURN_IF_ERROR(Annotate(CheckSettings(job_), file_.name));
    TROUPE_ASSIGN_OR_RETURN(placements_, PlacementTable::Import(file_, options_.ranks, graph_));
    for (int index = 0; index < job_.op_size(); ++index) {
      scope_.AddOrigin(file_.Where(file_.op_lines, index), job_.op(index));
    }
    for (const int index : file_.laid_out_ops) graph_.origins[index].has_own_sbp = false;
    for (int index = 0; index < job_.input_size(); ++index) {
      const int origin = scope_.AddOrigin(file_.Where(file_.input_lines, index), "input",
                                          job_.input(index).name());
      TROUPE_RETURN_IF_ERROR(scope_.At(origin, ImportInput(index, origin)));
    }
    for (const std::string& condition : job_.size_condition()) {
      TROUPE_RETURN_IF_ERROR(Annotate(sizes_.Check(condition), file_.name));
    }
    TROUPE_RETURN_IF_ERROR(ImportVariables());
    for (int index = 0; index < job_.op_size(); ++index) {
      TROUPE_RETURN_IF_ERROR(scope_.At(index, scope_.ImportOp(job_.op(index), index)));
    }
    TROUPE_RETURN_IF_ERROR(ImportResults());
    TROUPE_RETURN_IF_ERROR(Annotate(CheckTotalBytes(graph_), file_.name));
    return std::move(graph_);
  }

 private:
  template <typename Message>
  absl::StatusOr<Layout> LayoutOf(const Message& message, const TensorType& type,
                                  const Placement* fallback = nullptr) const {
    TROUPE_ASSIGN_OR_RETURN(const Placement* placement,
                            placements_.Find(message.placement(), fallback));
    const bool is_variable = std::is_same_v<Message, proto::Variable>;
    return ImportLayout(message.sbp(), placement, type, !is_variable);
  }

  ValueId AddSource(ops::Kind<ops::Source> kind, int index, int origin, TensorType type,
                    const Layout& layout) {
    Builder builder(graph_, {.origin = origin});
    const ValueId value = builder.Emit(kind({std::move(type), index}));
    graph_.values[value].name = graph_.origins[origin].name;
    return builder.Placed(value, layout);
  }

  absl::Status ImportInput(int index, int origin) {
    TROUPE_RETURN_IF_ERROR(CheckFileNames(job_.input(index)));
    TensorType type = TypeOf(job_.input(index));
    TROUPE_RETURN_IF_ERROR(CheckType(type));
    if (type.shape.empty() || type.shape[0] == 0) {
      return Refusal("shape ", ToString(type.shape), " must start with a batch of 1 or more");
    }
    type.shape[0] = options_.evaluation_rows.value_or(type.shape[0]);
    TROUPE_RETURN_IF_ERROR(sizes_.Add(job_.input(index), type.shape));
    TROUPE_ASSIGN_OR_RETURN(const Layout layout, LayoutOf(job_.input(index), type));
    Scope::Tensor tensor{AddSource(ops::kInput, index, origin, type, WithoutPartial(layout)),
                         origin};
    if (HasPartial(layout)) tensor.wanted = layout;
    return scope_.Define(graph_.origins[origin].name, std::move(tensor));
  }

  absl::Status ImportVariables() {
    const int first_origin = static_cast<int>(graph_.origins.size());
    for (int index = 0; index < job_.variable_size(); ++index) {
      const proto::Variable& variable = job_.variable(index);
      const int origin =
          scope_.AddOrigin(file_.Where(file_.variable_lines, index), "variable", variable.name());
      TROUPE_RETURN_IF_ERROR(scope_.At(origin, CheckVariable(variable)));
      variable_indices_.emplace(variable.name(), index);
      if (variable.tied_to().empty())
        TROUPE_RETURN_IF_ERROR(scope_.At(origin, ImportRoot(index, origin)));
    }
    for (int index = 0; index < job_.variable_size(); ++index) {
      if (job_.variable(index).tied_to().empty()) continue;
      TROUPE_RETURN_IF_ERROR(
          scope_.At(first_origin + index, ImportTie(index, first_origin + index)));
    }
    return absl::OkStatus();
  }

  absl::Status ImportRoot(int index, int origin) {
    const proto::Variable& variable = job_.variable(index);
    TensorType type = TypeOf(variable);
    const bool stored_as_bf16 = type.dtype == DType::kBF16 && variable.frozen();
    if (stored_as_bf16) type.dtype = DType::kF32;
    TROUPE_RETURN_IF_ERROR(CheckType(type));
    TROUPE_ASSIGN_OR_RETURN(const Layout layout, LayoutOf(variable, type));
    const ValueId value = AddSource(ops::kVariable, index, origin, type, layout);
    graph_.variables.push_back({.names = {variable.name()},
                                .job_index = index,
                                .value = value,
                                .trained = training_ && !variable.frozen() && IsFloat(type.dtype),
                                .stored_as_bf16 = stored_as_bf16});
    return scope_.Define(variable.name(), {value, origin});
  }

  absl::StatusOr<int> RootOf(int index) {
    std::vector<int*> links;
    while (!job_.variable(index).tied_to().empty()) {
      const std::string& next = job_.variable(index).tied_to();
      if (links.size() > job_.variable_size())
        return Refusal("its ties run in a circle through '", next, "'");
      const auto found = variable_indices_.find(next);
      if (found == variable_indices_.end()) return NotAVariable(next);
      links.push_back(&found->second);
      index = found->second;
    }
    // So that a long chain is followed only once.
    for (int* link : links) *link = index;
    return index;
  }

  absl::Status NotAVariable(const std::string& name) const {
    std::vector<std::string> known;
    for (const proto::Variable& variable : job_.variable()) known.push_back(variable.name());
    return Refusal("tied_to names '", name, "', which is not a variable",
                   SuggestNearest(name, known));
  }

  absl::Status ImportTie(int index, int origin) {
    const proto::Variable& tie = job_.variable(index);
    TROUPE_ASSIGN_OR_RETURN(const int root_index, RootOf(index));
    Variable& root =
        *std::ranges::lower_bound(graph_.variables, root_index, {}, &Variable::job_index);
    if (tie.frozen() && !job_.variable(root_index).frozen()) {
      return Refusal("is frozen, but is a name of '", root.names[0], "', which is not");
    }
    // F32 is also what an unset dtype reads as.
    if (const DType dtype = TypeOf(job_.variable(root_index)).dtype;
        tie.dtype() != proto::F32 && TypeOf(tie).dtype != dtype) {
      return Refusal("has another dtype than '", root.names[0], "', which is ", NameOf(dtype));
    }
    root.names.push_back(tie.name());
    Scope::Tensor tensor{root.value, origin};
    if (!tie.placement().empty() || !tie.sbp().empty()) {
      const Layout& own = graph_.layout(root.value);
      TROUPE_ASSIGN_OR_RETURN(Layout layout, LayoutOf(tie, graph_.type(root.value), own.placement));
      if (layout != own) tensor.wanted = std::move(layout);
    }
    return scope_.Define(graph_.origins[origin].name, std::move(tensor));
  }

  absl::Status ImportResults() {
    std::unordered_set<std::string_view> named;
    for (const std::string& name : job_.output()) {
      const absl::StatusOr<ValueId> value = scope_.Use(name);
      if (!value.ok()) return Annotate(value.status(), absl::StrCat(file_.name, ": output"));
      const bool repeated = !named.insert(name).second;
      if (!repeated && !options_.evaluation_rows) graph_.outputs.push_back({name, *value});
    }
    if (!job_.has_train() || options_.forward_only) return absl::OkStatus();
    TROUPE_RETURN_IF_ERROR(ImportMetric("loss", job_.train().loss(), "loss"));
    for (const std::string& name : job_.train().metric()) {
      if (!training_) break;
      TROUPE_RETURN_IF_ERROR(ImportMetric("metric", name, absl::StrCat(kJobMetric, name)));
    }
    return absl::OkStatus();
  }

  absl::Status ImportMetric(std::string_view field, const std::string& tensor, std::string name) {
    const std::string where = absl::StrCat(file_.name, ": train: ", field);
    const absl::StatusOr<ValueId> value = scope_.Use(tensor);
    if (!value.ok()) return Annotate(value.status(), where);
    if (!IsFloat(graph_.type(*value).dtype) || ElementCount(graph_.shape(*value)) != 1) {
      return Refusal(where, ": ", Describe(Builder(graph_, {}), *value), " must be one F32 number");
    }
    graph_.metrics.push_back({std::move(name), *value});
    return absl::OkStatus();
  }

  const JobFile& file_;
  const proto::Job& job_;
  const ImportOptions& options_;
  const bool training_;
  Graph graph_;
  PlacementTable placements_;
  NamedSizes sizes_;
  Scope scope_{graph_, {&placements_, training_, job_.seed(), &sizes_}};
  // A tie's entry may skip ahead to its root.
  std::unordered_map<std::string, int> variable_indices_;
};

}  // namespace

absl::StatusOr<Graph> Import(const JobFile& file, const ImportOptions& options) {
  return Importer(file, options).Run();
}

}  // namespace troupe
