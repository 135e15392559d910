#include "job/passes/import.h"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <utility>

#include "base/nearest.h"
#include "job/graph/op_definition.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/registry.h"
#include "job/passes/check_settings.h"
#include "job/passes/import_layouts.h"

namespace troupe {
namespace {

namespace protobuf = google::protobuf;

// Null if the op names no kind.
const protobuf::FieldDescriptor* KindOf(const proto::Op& op) {
  return proto::Op::descriptor()->FindFieldByNumber(op.kind_case());
}

Attributes AttributesOf(const protobuf::Message& message) {
  const protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  Attributes attributes;
  for (const protobuf::FieldDescriptor* field : fields) {
    using Field = protobuf::FieldDescriptor;
    if (field->is_repeated()) {
      Shape values(reflection.FieldSize(message, field));
      for (int index = 0; index < values.size(); ++index) {
        values[index] = reflection.GetRepeatedInt64(message, field, index);
      }
      attributes.Set(field->name(), std::move(values));
    } else if (field->cpp_type() == Field::CPPTYPE_DOUBLE) {
      attributes.Set(field->name(), reflection.GetDouble(message, field));
    } else if (field->cpp_type() == Field::CPPTYPE_BOOL) {
      attributes.Set(field->name(), int64_t{reflection.GetBool(message, field)});
    } else if (field->cpp_type() == Field::CPPTYPE_ENUM) {
      attributes.Set(field->name(), int64_t{reflection.GetEnumValue(message, field)});
    } else if (field->cpp_type() == Field::CPPTYPE_STRING) {
      attributes.Set(field->name(), reflection.GetString(message, field));
    } else {
      attributes.Set(field->name(), reflection.GetInt64(message, field));
    }
  }
  return attributes;
}

template <typename Message>
TensorType TypeOf(const Message& message) {
  return {static_cast<DType>(message.dtype()), {message.shape().begin(), message.shape().end()}};
}

bool HasPartial(const Layout& layout) { return layout != WithoutPartial(layout); }

class Importer {
 public:
  Importer(const JobFile& file, const ImportOptions& options)
      : file_(file),
        job_(file.job),
        options_(options),
        training_(job_.has_train() && !options.evaluation_rows) {}

  absl::StatusOr<Graph> Run() && {
    if (job_.op().empty() && job_.variable().empty() && job_.input().empty()) {
      return Refusal(file_.name, ": the job is empty");
    }
    TROUPE_RETURN_IF_ERROR(Annotate(CheckSettings(job_), file_.name));
    TROUPE_ASSIGN_OR_RETURN(placements_, PlacementTable::Import(file_, options_.ranks, graph_));
    for (int index = 0; index < job_.op_size(); ++index) {
      const proto::Op& op = job_.op(index);
      AddOrigin(file_.Where(file_.op_lines, index), KindOf(op) ? KindOf(op)->name() : "op",
                op.output().empty() ? "" : op.output(0));
    }
    for (int index = 0; index < job_.input_size(); ++index) {
      const int origin =
          AddOrigin(file_.Where(file_.input_lines, index), "input", job_.input(index).name());
      TROUPE_RETURN_IF_ERROR(At(origin, ImportInput(index, origin)));
    }
    TROUPE_RETURN_IF_ERROR(ImportVariables());
    for (int index = 0; index < job_.op_size(); ++index) {
      TROUPE_RETURN_IF_ERROR(At(index, ImportOp(job_.op(index), index)));
    }
    TROUPE_RETURN_IF_ERROR(ImportResults());
    return std::move(graph_);
  }

 private:
  // What a name stands for. A tie's layout is applied at its first use, so that a copy on another
  // pipeline stage exists no earlier than it must.
  struct Tensor {
    ValueId value = kNoValue;
    int origin = 0;
    std::optional<Layout> wanted;
  };

  int AddOrigin(const std::string& where, std::string_view what, const std::string& name) {
    graph_.origins.push_back({absl::StrCat(where, ": ", what, " '", name, "'"), name});
    return static_cast<int>(graph_.origins.size()) - 1;
  }

  absl::Status At(int origin, const absl::Status& status) const {
    return Annotate(status, graph_.origins[origin].description);
  }

  absl::Status Define(Tensor tensor) {
    const std::string& name = graph_.origins[tensor.origin].name;
    if (name.empty()) return Refusal("needs a name");
    const auto [entry, added] = tensors_.emplace(name, std::move(tensor));
    if (added) return absl::OkStatus();
    return Refusal("the name is taken by ", graph_.origins[entry->second.origin].description);
  }

  absl::StatusOr<ValueId> Use(const std::string& name) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) return Undefined(name);
    Tensor& tensor = found->second;
    if (tensor.wanted) {
      Builder builder(graph_, {.placement = tensor.wanted->placement, .origin = tensor.origin});
      tensor.value = builder.Map("identity", {tensor.value});
      builder.last_node().required_sbp = std::move(tensor.wanted->sbp);
      graph_.values[tensor.value].name = name;
      tensor.wanted.reset();
    }
    return tensor.value;
  }

  absl::Status Undefined(const std::string& name) const {
    std::vector<std::string> known;
    for (const Origin& origin : graph_.origins) {
      if (origin.name == name) {
        return Refusal("'", name, "' is used before its definition at ", origin.description);
      }
      if (tensors_.contains(origin.name)) known.push_back(origin.name);
    }
    return Refusal("there is no tensor '", name, "'", SuggestNearest(name, known));
  }

  template <typename Message>
  absl::StatusOr<Layout> LayoutOf(const Message& message, const TensorType& type,
                                  const Placement* fallback = nullptr) const {
    TROUPE_ASSIGN_OR_RETURN(const Placement* placement,
                            placements_.Find(message.placement(), fallback));
    TROUPE_ASSIGN_OR_RETURN(Layout layout, ImportLayout(message.sbp(), placement, type.shape));
    if (message.sbp().find_first_of("Pp") == std::string::npos) return layout;
    // Judged as written, so that the answer does not depend on the number of ranks.
    if (std::ranges::count(*ParseSbp(message.sbp()), Sbp::Partial()) > 0 &&
        (type.dtype == DType::kBool || std::is_same_v<Message, proto::Variable>)) {
      return Refusal("sbp \"", message.sbp(), "\": a variable or a BOOL tensor cannot be P");
    }
    return layout;
  }

  ValueId AddSource(std::string_view kind, int index, int origin, TensorType type,
                    const Layout& layout) {
    Builder builder(graph_, {.origin = origin});
    const ValueId value = builder.Emit(kind, {}, {std::move(type)}, {{"index", int64_t{index}}});
    graph_.values[value].name = graph_.origins[origin].name;
    return builder.Placed(value, layout);
  }

  absl::Status ImportInput(int index, int origin) {
    TensorType type = TypeOf(job_.input(index));
    TROUPE_RETURN_IF_ERROR(CheckType(type));
    if (type.shape.empty() || type.shape[0] == 0) {
      return Refusal("shape ", ToString(type.shape), " must start with a batch of 1 or more");
    }
    type.shape[0] = options_.evaluation_rows.value_or(type.shape[0]);
    TROUPE_ASSIGN_OR_RETURN(const Layout layout, LayoutOf(job_.input(index), type));
    Tensor tensor{AddSource("input", index, origin, type, WithoutPartial(layout)), origin};
    if (HasPartial(layout)) tensor.wanted = layout;
    return Define(std::move(tensor));
  }

  absl::Status ImportVariables() {
    const int first_origin = static_cast<int>(graph_.origins.size());
    for (int index = 0; index < job_.variable_size(); ++index) {
      const proto::Variable& variable = job_.variable(index);
      const int origin =
          AddOrigin(file_.Where(file_.variable_lines, index), "variable", variable.name());
      TROUPE_RETURN_IF_ERROR(At(origin, CheckVariable(variable)));
      variable_indices_.emplace(variable.name(), index);
      if (variable.tied_to().empty()) TROUPE_RETURN_IF_ERROR(At(origin, ImportRoot(index, origin)));
    }
    for (int index = 0; index < job_.variable_size(); ++index) {
      if (job_.variable(index).tied_to().empty()) continue;
      TROUPE_RETURN_IF_ERROR(At(first_origin + index, ImportTie(index, first_origin + index)));
    }
    return absl::OkStatus();
  }

  absl::Status ImportRoot(int index, int origin) {
    const proto::Variable& variable = job_.variable(index);
    const TensorType type = TypeOf(variable);
    TROUPE_RETURN_IF_ERROR(CheckType(type));
    TROUPE_ASSIGN_OR_RETURN(const Layout layout, LayoutOf(variable, type));
    const ValueId value = AddSource("variable", index, origin, type, layout);
    graph_.variables.push_back({.names = {variable.name()},
                                .job_index = index,
                                .value = value,
                                .trained = training_ && !variable.frozen() && IsFloat(type.dtype)});
    return Define({value, origin});
  }

  absl::StatusOr<int> RootOf(int index) const {
    for (int hops = 0; !job_.variable(index).tied_to().empty(); ++hops) {
      const std::string& next = job_.variable(index).tied_to();
      if (hops > job_.variable_size())
        return Refusal("its ties run in a circle through '", next, "'");
      const auto found = variable_indices_.find(next);
      if (found == variable_indices_.end()) {
        return Refusal("tied_to names '", next, "', which is not a variable");
      }
      index = found->second;
    }
    return index;
  }

  absl::Status ImportTie(int index, int origin) {
    const proto::Variable& tie = job_.variable(index);
    TROUPE_ASSIGN_OR_RETURN(const int root_index, RootOf(index));
    Variable& root =
        *std::ranges::lower_bound(graph_.variables, root_index, {}, &Variable::job_index);
    if (tie.frozen() && !job_.variable(root_index).frozen()) {
      return Refusal("is frozen, but is a name of '", root.names[0], "', which is not");
    }
    root.names.push_back(tie.name());
    Tensor tensor{root.value, origin};
    if (!tie.placement().empty() || !tie.sbp().empty()) {
      const Layout& own = graph_.layout(root.value);
      TROUPE_ASSIGN_OR_RETURN(Layout layout, LayoutOf(tie, graph_.type(root.value), own.placement));
      if (layout != own) tensor.wanted = std::move(layout);
    }
    return Define(std::move(tensor));
  }

  static absl::StatusOr<const OpDefinition*> DefinitionOf(const proto::Op& op) {
    if (KindOf(op) == nullptr) return Refusal("needs a kind, as in relu {}");
    const OpDefinition* definition = FindOp(KindOf(op)->name());
    if (definition == nullptr) return Refusal("this op is not available in this version");
    if (op.output_size() != 1) return Refusal("needs one output, but has ", op.output_size());
    const int least = definition->least_inputs;
    const int most = definition->most_inputs;
    if (op.input_size() < least || op.input_size() > most) {
      return Refusal("takes ", least, most == least ? "" : absl::StrCat(" to ", most),
                     most == 1 ? " input" : " inputs", ", but has ", op.input_size());
    }
    return definition;
  }

  absl::Status ImportOp(const proto::Op& op, int origin) {
    TROUPE_ASSIGN_OR_RETURN(const OpDefinition* definition, DefinitionOf(op));
    std::vector<ValueId> inputs;
    for (const std::string& name : op.input()) {
      TROUPE_ASSIGN_OR_RETURN(inputs.emplace_back(), Use(name));
    }
    const Placement* inherited = inputs.empty() ? nullptr : graph_.layout(inputs[0]).placement;
    TROUPE_ASSIGN_OR_RETURN(const Placement* placement,
                            placements_.Find(op.placement(), inherited));
    Builder builder(graph_, {.placement = placement,
                             .origin = origin,
                             .recompute = op.recompute(),
                             .training = training_,
                             .seed = job_.seed()});
    const protobuf::Message& settings = proto::Op::GetReflection()->GetMessage(op, KindOf(op));
    TROUPE_ASSIGN_OR_RETURN(const ValueId output,
                            definition->build(builder, inputs, AttributesOf(settings)));
    TROUPE_RETURN_IF_ERROR(CheckType(graph_.type(output)));
    graph_.values[output].name = op.output(0);
    if (!op.sbp().empty()) {
      TROUPE_ASSIGN_OR_RETURN(Layout layout, LayoutOf(op, graph_.type(output), placement));
      builder.last_node().required_sbp = std::move(layout.sbp);
    }
    return Define({output, origin});
  }

  absl::Status ImportResults() {
    for (const std::string& name : job_.output()) {
      const absl::StatusOr<ValueId> value = Use(name);
      if (!value.ok()) return Annotate(value.status(), absl::StrCat(file_.name, ": output"));
      const bool repeated = std::ranges::count(graph_.outputs, name, &NamedValue::name) > 0;
      if (!repeated && !options_.evaluation_rows) graph_.outputs.push_back({name, *value});
    }
    if (!job_.has_train()) return absl::OkStatus();
    const std::string where = absl::StrCat(file_.name, ": train: loss");
    const absl::StatusOr<ValueId> loss = Use(job_.train().loss());
    if (!loss.ok()) return Annotate(loss.status(), where);
    if (!IsFloat(graph_.type(*loss).dtype) || ElementCount(graph_.shape(*loss)) != 1) {
      return Refusal(where, ": ", Describe(Builder(graph_, {}), *loss), " must be one F32 number");
    }
    graph_.metrics.push_back({"loss", *loss});
    return absl::OkStatus();
  }

  const JobFile& file_;
  const proto::Job& job_;
  const ImportOptions& options_;
  const bool training_;
  Graph graph_;
  PlacementTable placements_;
  std::unordered_map<std::string, Tensor> tensors_;
  std::unordered_map<std::string, int> variable_indices_;
};

}  // namespace

absl::StatusOr<Graph> Import(const JobFile& file, const ImportOptions& options) {
  return Importer(file, options).Run();
}

}  // namespace troupe
