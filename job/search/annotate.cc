#include "job/search/annotate.h"

#include <algorithm>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "job/kinds/step.h"
#include "job/passes/autograd.h"
#include "job/passes/choose_layouts.h"
#include "job/passes/import.h"
#include "job/passes/prune.h"
#include "job/search/cuts.h"
#include "job/search/model_cost.h"
#include "job/search/tensor_split.h"

namespace troupe {
namespace {

template <typename Visit>
void ForEachAnnotated(const proto::Job& job, Visit visit) {
  const auto visit_all = [&](const auto& list, auto name_of) {
    for (const auto& entry : list) {
      if (!entry.sbp().empty()) visit(name_of(entry), entry.sbp());
    }
  };
  const auto own_name = [](const auto& entry) { return entry.name(); };
  visit_all(job.input(), own_name);
  visit_all(job.variable(), own_name);
  visit_all(job.op(), [](const proto::Op& op) { return op.output().empty() ? "" : op.output(0); });
}

// The numbers of entries in the job's SBP strings.
std::set<int64_t> AnnotatedAxes(const proto::Job& job) {
  std::set<int64_t> counts;
  ForEachAnnotated(job, [&](const std::string& /*name*/, const std::string& sbp) {
    counts.insert(std::ranges::count(sbp, ',') + 1);
  });
  return counts;
}

// The forward graph of the model alone, with its inputs split over `data` ranks.
absl::StatusOr<Graph> BareGraph(JobFile file, int64_t data) {
  const auto clear = [](auto& list) {
    for (auto& entry : list) {
      entry.clear_placement();
      entry.clear_sbp();
    }
  };
  file.job.clear_placement();
  clear(*file.job.mutable_input());
  clear(*file.job.mutable_variable());
  clear(*file.job.mutable_op());
  for (proto::Input& input : *file.job.mutable_input()) input.set_sbp("S(0)");
  TROUPE_ASSIGN_OR_RETURN(Graph graph,
                          Import(file, {.ranks = static_cast<int>(data),
                                        .forward_only = file.job.train().loss().empty() &&
                                                        !file.job.output().empty()}));
  DropCustomGradients(graph);
  Prune(graph);
  return graph;
}

class MeshAnnotator {
 public:
  MeshAnnotator(JobFile& file, const Mesh& mesh, const Hardware& hardware, const proto::Job* like)
      : file_(file), job_(file.job), mesh_(mesh), hardware_(hardware), like_(like) {
    const bool both = AnnotatedAxes(job_).contains(2);
    has_tensor_axis_ = both || mesh.tensor > 1;
    has_data_axis_ = both || mesh.data > 1 || !has_tensor_axis_;
  }

  absl::Status Run() {
    if (like_ != nullptr) CopyVariableLayouts();
    if (like_ == nullptr && mesh_.pipeline > std::max(1, job_.op_size())) {
      return Refusal(file_.name, ": cannot cut ", job_.op_size(), " ops into ", mesh_.pipeline,
                     " stages");
    }
    if (mesh_.tensor > 1 || mesh_.pipeline > 1) {
      TROUPE_ASSIGN_OR_RETURN(Graph graph, BareGraph(file_, mesh_.data));
      if (mesh_.pipeline > 1) PlaceOnStages(graph);
      if (mesh_.tensor > 1) SplitTensors(std::move(graph));
    }
    for (proto::Input& input : *job_.mutable_input())
      SetSbp(input, Sbp::Split(0), Sbp::Broadcast());
    AddPlacements();
    return absl::OkStatus();
  }

 private:
  static std::string StageName(int64_t stage) { return absl::StrCat("stage ", stage); }

  template <typename Message>
  void SetSbp(Message& message, Sbp data, const Sbp& tensor) const {
    if (!message.sbp().empty()) return;
    data.unit = 1;
    Sbps entries;
    if (has_data_axis_) entries.push_back(data);
    if (has_tensor_axis_) entries.push_back(tensor);
    message.set_sbp(ToString(entries));
  }

  void AddPlacements() {
    const int64_t size = mesh_.data * mesh_.tensor;
    for (int64_t stage = 0; stage < mesh_.pipeline; ++stage) {
      proto::Placement& placement = *job_.add_placement();
      placement.set_name(StageName(stage));
      for (int64_t rank = 0; rank < size; ++rank) placement.add_ranks(stage * size + rank);
      const auto add_axis = [&](std::string_view name, int64_t ranks) {
        placement.add_axis_names(name);
        placement.add_mesh(ranks);
      };
      if (has_data_axis_) add_axis("data", mesh_.data);
      if (has_tensor_axis_) add_axis("tensor", mesh_.tensor);
    }
  }

  void CopyVariableLayouts() {
    std::unordered_map<std::string_view, const proto::Variable*> known;
    for (const proto::Variable& variable : like_->variable()) known[variable.name()] = &variable;
    for (proto::Variable& variable : *job_.mutable_variable()) {
      if (!variable.tied_to().empty() || !known.contains(variable.name())) continue;
      variable.set_placement(known.at(variable.name())->placement());
      variable.set_sbp(known.at(variable.name())->sbp());
      SetSbp(variable, Sbp::Broadcast(), Sbp::Broadcast());
    }
  }

  // Where the variables have their stages, an op runs on the latest that any of its inputs is on.
  std::vector<int> StagesOfInputs(const Graph& graph) const {
    std::vector<int> of_values(graph.values.size());
    for (const Variable& variable : graph.variables) {
      for (int stage = 0; stage < mesh_.pipeline; ++stage) {
        if (job_.variable(variable.job_index).placement() == StageName(stage))
          of_values[variable.value] = stage;
      }
    }
    std::vector<int> of_ops(job_.op_size());
    for (const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) {
        of_ops[node.origin] = std::max(of_ops[node.origin], of_values[input]);
        for (const ValueId output : node.outputs) of_values[output] = of_ops[node.origin];
      }
    }
    return of_ops;
  }

  // An input or variable goes where it is first read. A tied name stays with its root, and is sent
  // once a step to the other stages that read it.
  void PlaceOnStages(const Graph& graph) {
    const std::vector<int> stages =
        like_ != nullptr ? StagesOfInputs(graph)
                         : CutIntoStages(ProfileOps(graph, job_.op_size(), hardware_),
                                         static_cast<int>(mesh_.pipeline), hardware_);
    for (int op = 0; op < stages.size(); ++op)
      job_.mutable_op(op)->set_placement(StageName(stages[op]));
    std::vector<int> first_stage(graph.values.size());
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      for (const ValueId input : node->inputs) first_stage[input] = stages[node->origin];
    }
    for (const Node& node : graph.nodes) {
      if (!node.Is(ops::kInput, ops::kVariable)) continue;
      const int index = node.op.As<ops::Source>().index;
      const std::string stage = StageName(first_stage[node.outputs[0]]);
      if (node.Is(ops::kInput)) job_.mutable_input(index)->set_placement(stage);
      if (node.Is(ops::kVariable) && like_ == nullptr)
        job_.mutable_variable(index)->set_placement(stage);
    }
  }

  TensorSplit FixedByJob(const Graph& graph) const {
    std::unordered_map<std::string_view, ValueId> by_name;
    for (ValueId value = 0; value < graph.values.size(); ++value)
      by_name[graph.values[value].name] = value;
    TensorSplit fixed;
    ForEachAnnotated(job_, [&](const std::string& name, const std::string& text) {
      // What is wrong with an annotation is the compiler's to report.
      const absl::StatusOr<Sbps> sbp = ParseSbp(text);
      const auto value = by_name.find(name);
      if (!sbp.ok() || value == by_name.end()) return;
      Sbp entry = sbp->back();
      if (entry.axis < 0) entry.axis += static_cast<int>(graph.shape(value->second).size());
      fixed[value->second] = entry;
    });
    return fixed;
  }

  void SplitTensors(Graph graph) {
    const TensorSplit split = ChooseTensorSplit(graph, mesh_.tensor, FixedByJob(graph), hardware_);
    std::vector<int> origins(graph.values.size());
    for (const Node& node : graph.nodes) origins[node.outputs[0]] = node.origin;
    for (const Variable& variable : graph.variables) {
      const auto chosen = split.find(variable.value);
      if (chosen == split.end()) continue;
      SetSbp(*job_.mutable_variable(variable.job_index), Sbp::Broadcast(), chosen->second);
    }
    // An op's SBP must name the data axis too, so find what data parallelism makes of it.
    ChooseLayouts(graph);
    for (const auto& [value, tensor] : split) {
      const Sbps& data = graph.layout(value).sbp;
      if (origins[value] >= job_.op_size() || data.empty()) continue;
      if (job_.op(origins[value]).sbp().empty()) file_.laid_out_ops.push_back(origins[value]);
      SetSbp(*job_.mutable_op(origins[value]), data[0], tensor);
    }
  }

  JobFile& file_;
  proto::Job& job_;
  const Mesh& mesh_;
  const Hardware& hardware_;
  const proto::Job* like_;
  bool has_data_axis_ = false;
  bool has_tensor_axis_ = false;
};

}  // namespace

bool HasAnySbp(const proto::Job& job) { return !AnnotatedAxes(job).empty(); }

bool AcceptsMesh(const proto::Job& job, const Mesh& mesh) {
  const bool two_axes = mesh.data > 1 && mesh.tensor > 1;
  return job.placement().empty() && !(two_axes && AnnotatedAxes(job).contains(1));
}

absl::Status AnnotateWithMesh(JobFile& file, const Mesh& mesh, const Hardware& hardware,
                              const proto::Job* like) {
  // The stages are about to be named, so a name that is there now can only be a mistake.
  const auto names_placement = [](const auto& entry) { return !entry.placement().empty(); };
  if (std::ranges::any_of(file.job.input(), names_placement) ||
      std::ranges::any_of(file.job.variable(), names_placement) ||
      std::ranges::any_of(file.job.op(), names_placement)) {
    return Import(file, {}).status();
  }
  return MeshAnnotator(file, mesh, hardware, like).Run();
}

absl::Status AnnotateRecomputation(JobFile& file, bool recompute, const Hardware& hardware) {
  proto::Job& job = file.job;
  if (recompute && std::ranges::any_of(job.op(), &proto::Op::recompute)) return absl::OkStatus();
  std::vector<bool> marks(job.op_size());
  if (recompute) {
    TROUPE_ASSIGN_OR_RETURN(const Graph graph, BareGraph(file, 1));
    marks = ChooseRecomputed(ProfileOps(graph, job.op_size(), hardware));
  }
  for (int op = 0; op < job.op_size(); ++op) job.mutable_op(op)->set_recompute(marks[op]);
  return absl::OkStatus();
}

}  // namespace troupe
