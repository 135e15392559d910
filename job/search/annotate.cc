#include "job/search/annotate.h"

#include <algorithm>
#include <set>
#include <string>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "job/kinds/step.h"
#include "job/passes/import.h"
#include "job/passes/joint_products.h"
#include "job/passes/prune.h"
#include "job/search/cuts.h"
#include "job/search/expert_split.h"
#include "job/search/model_cost.h"
#include "job/search/sequence_split.h"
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

class MeshAnnotator {
 public:
  MeshAnnotator(JobFile& file, const Mesh& mesh, const Hardware& hardware, const proto::Job* like,
                const MeshOptions& options)
      : file_(file),
        job_(file.job),
        mesh_(mesh),
        hardware_(hardware),
        like_(like),
        options_(options) {
    const bool both = AnnotatedAxes(job_).contains(2);
    const auto add = [&](std::string_view name, int64_t ranks, bool splits_batch, bool needed) {
      if (ranks > 1 || needed) axes_.push_back({name, ranks, splits_batch});
    };
    const bool alone = mesh.batch_parts() * mesh.context * mesh.tensor == 1;
    add(kReplicaAxis, mesh.replica, true, false);
    add("data", mesh.data, true, both || alone);
    add("expert", mesh.expert, true, false);
    add(kContextAxis, mesh.context, false, false);
    add("tensor", mesh.tensor, false, both);
  }

  absl::Status Run() {
    if (like_ != nullptr) CopyVariableLayouts();
    if (like_ == nullptr && Chunks() > std::max(1, job_.op_size())) {
      return Refusal(file_.name, ": cannot cut ", job_.op_size(), " ops into ", Chunks(),
                     Chunks() > mesh_.pipeline ? " chunks" : " stages");
    }
    if (mesh_.tensor * mesh_.pipeline * mesh_.context * mesh_.expert > 1) {
      TROUPE_ASSIGN_OR_RETURN(Graph graph, BareGraph(file_));
      TROUPE_RETURN_IF_ERROR(Annotate(SplitModel(graph), file_.name));
      Write(graph);
    }
    for (proto::Input& input : *job_.mutable_input()) SetSbp(input, kNoValue);
    AddPlacements();
    return absl::OkStatus();
  }

 private:
  struct Axis {
    std::string_view name;
    int64_t ranks = 1;
    bool splits_batch = false;
    AxisSplit split;
  };

  static std::string StageName(int64_t stage) { return absl::StrCat("stage ", stage); }
  int64_t Chunks() const { return mesh_.pipeline > 1 ? mesh_.pipeline * options_.chunks : 1; }
  AxisSplit& SplitAlong(std::string_view name) {
    return std::ranges::find(axes_, name, &Axis::name)->split;
  }

  // A later job of a script, such as one for evaluation, may lack what the first one splits.
  absl::Status SplitModel(Graph& graph) {
    if (mesh_.pipeline > 1) PlaceOnStages(graph);
    if (mesh_.expert > 1) {
      ExpertSplit experts = SplitExperts(graph, mesh_.expert);
      if (experts.split.empty() && like_ == nullptr) {
        return Refusal("expert=", mesh_.expert,
                       " needs a routed_matmul whose weights are a variable of ", mesh_.expert,
                       " experts or more");
      }
      SplitAlong("expert") = std::move(experts.split);
      for (const int op : experts.gathered_ops) {
        if (options_.recomputes_experts && job_.has_train())
          job_.mutable_op(op)->set_recompute(true);
      }
    }
    if (mesh_.context > 1) {
      SplitAlong(kContextAxis) = SplitSequence(graph);
      if (SplitAlong(kContextAxis).empty() && like_ == nullptr)
        return Refusal("context=", mesh_.context,
                       " needs attention, or an input with a second axis");
    }
    if (mesh_.tensor > 1) SplitTensors(graph);
    return absl::OkStatus();
  }

  // What the axes' rules leave open is the compiler's to choose for an op, and otherwise B, or for
  // an input its batch.
  template <typename Message>
  void SetSbp(Message& message, ValueId value) const {
    if (!message.sbp().empty()) return;
    Sbps entries;
    for (const Axis& axis : axes_) {
      const bool splits = std::is_same_v<Message, proto::Input> && axis.splits_batch;
      const Sbp usual = std::is_same_v<Message, proto::Op> ? Sbp::Any()
                        : splits                           ? Sbp::Split(0)
                                                           : Sbp::Broadcast();
      const auto chosen = axis.split.find(value);
      entries.push_back(chosen != axis.split.end() && !splits ? chosen->second : usual);
    }
    message.set_sbp(ToString(entries));
  }

  void Write(const Graph& graph) {
    for (const Node& node : graph.nodes) {
      const ValueId value = node.outputs[0];
      if (std::ranges::none_of(axes_, [&](const Axis& axis) { return axis.split.contains(value); }))
        continue;
      if (node.Is(ops::kInput)) {
        SetSbp(*job_.mutable_input(node.op.As<ops::Source>().index), value);
      } else if (node.Is(ops::kVariable)) {
        SetSbp(*job_.mutable_variable(node.op.As<ops::Source>().index), value);
      } else if (node.origin < job_.op_size() && job_.op(node.origin).sbp().empty()) {
        file_.laid_out_ops.push_back(node.origin);
        SetSbp(*job_.mutable_op(node.origin), value);
      }
    }
  }

  void AddPlacements() {
    const int64_t size = mesh_.batch_parts() * mesh_.context * mesh_.tensor;
    for (int64_t stage = 0; stage < mesh_.pipeline; ++stage) {
      proto::Placement& placement = *job_.add_placement();
      placement.set_name(StageName(stage));
      for (int64_t rank = 0; rank < size; ++rank) placement.add_ranks(stage * size + rank);
      for (const Axis& axis : axes_) {
        placement.add_axis_names(axis.name);
        placement.add_mesh(axis.ranks);
      }
    }
  }

  void CopyVariableLayouts() {
    std::unordered_map<std::string_view, const proto::Variable*> known;
    for (const proto::Variable& variable : like_->variable()) known[variable.name()] = &variable;
    for (proto::Variable& variable : *job_.mutable_variable()) {
      if (!variable.tied_to().empty() || !known.contains(variable.name())) continue;
      variable.set_placement(known.at(variable.name())->placement());
      variable.set_sbp(known.at(variable.name())->sbp());
      SetSbp(variable, kNoValue);
    }
  }

  // Where the variables have their stages, an op runs with the weights that it is the first to
  // read, and otherwise where the latest of its inputs was made.
  std::vector<int> StagesOfInputs(const Graph& graph) const {
    const std::vector<bool> from_data = DependsOn(graph, ops::kInput);
    const std::vector<bool> from_variables = DependsOn(graph, ops::kVariable);
    std::vector<int> of_values(graph.values.size());
    for (const Variable& variable : graph.variables) {
      for (int stage = 0; stage < mesh_.pipeline; ++stage) {
        if (job_.variable(variable.job_index).placement() == StageName(stage))
          of_values[variable.value] = stage;
      }
    }
    std::vector<int> of_ops(job_.op_size());
    std::vector<bool> is_read(graph.values.size());
    for (const Node& node : graph.nodes) {
      if (node.inputs.empty() || node.origin >= of_ops.size()) continue;
      const ValueId leader = std::ranges::max(node.inputs, {}, [&](ValueId input) {
        const bool is_new_weight = from_variables[input] && !from_data[input] && !is_read[input];
        return std::tuple<bool, bool, ValueId>(is_new_weight,
                                               from_variables[input] && from_data[input], input);
      });
      of_ops[node.origin] = of_values[leader];
      for (const ValueId input : node.inputs) is_read[input] = true;
      for (const ValueId output : node.outputs) of_values[output] = of_values[leader];
    }
    return of_ops;
  }

  std::vector<int> StagesOfChunks(const Graph& graph) const {
    std::vector<int> stages = CutIntoStages(ProfileOps(graph, job_.op_size(), hardware_),
                                            static_cast<int>(Chunks()), hardware_);
    const auto count = static_cast<int>(mesh_.pipeline);
    for (int& chunk : stages) {
      const bool returns = options_.in_a_v && chunk / count % 2 == 1;
      chunk = returns ? count - 1 - chunk % count : chunk % count;
    }
    return stages;
  }

  // An input or variable goes where it is first read. A tied name stays with its root, and is sent
  // once a step to the other stages that read it.
  void PlaceOnStages(const Graph& graph) {
    const std::vector<int> stages =
        like_ != nullptr ? StagesOfInputs(graph) : StagesOfChunks(graph);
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

  AxisSplit FixedByJob(const Graph& graph) const {
    std::unordered_map<std::string_view, ValueId> by_name;
    for (ValueId value = 0; value < graph.values.size(); ++value)
      by_name[graph.values[value].name] = value;
    AxisSplit fixed;
    ForEachAnnotated(job_, [&](const std::string& name, const std::string& text) {
      // What is wrong with an annotation is the compiler's to report.
      const absl::StatusOr<Sbps> sbp = ParseSbp(text);
      const auto value = by_name.find(name);
      if (!sbp.ok() || value == by_name.end() || sbp->back().is_any()) return;
      Sbp entry = sbp->back();
      if (entry.axis < 0) entry.axis += static_cast<int>(graph.shape(value->second).size());
      fixed[value->second] = entry;
    });
    return fixed;
  }

  void SplitTensors(Graph& graph) {
    const AxisSplit fixed = FixedByJob(graph);
    const auto is_open = [&](const Node& cut) { return job_.op(cut.origin).sbp().empty(); };
    const bool has_own_splits = like_ == nullptr && !fixed.empty();
    const std::vector<WeightPart> parts =
        has_own_splits ? std::vector<WeightPart>() : SeparateProducts(graph, is_open);
    Prune(graph);
    TensorSplit chosen = ChooseTensorSplit(graph, mesh_.tensor, fixed, parts, hardware_);
    SplitSequenceBetweenBlocks(graph, mesh_.tensor * mesh_.context, fixed, chosen);
    SplitAlong("tensor") = std::move(chosen.split);
  }

  JobFile& file_;
  proto::Job& job_;
  const Mesh& mesh_;
  const Hardware& hardware_;
  const proto::Job* like_;
  const MeshOptions& options_;
  std::vector<Axis> axes_;
};

}  // namespace

bool HasAnySbp(const proto::Job& job) { return !AnnotatedAxes(job).empty(); }

bool AcceptsMesh(const proto::Job& job, const Mesh& mesh) {
  if (mesh.replica * mesh.expert * mesh.context > 1 && HasAnySbp(job)) return false;
  const bool two_axes = mesh.data > 1 && mesh.tensor > 1;
  return job.placement().empty() && !(two_axes && AnnotatedAxes(job).contains(1));
}

absl::Status AnnotateWithMesh(JobFile& file, const Mesh& mesh, const Hardware& hardware,
                              const proto::Job* like, const MeshOptions& options) {
  // The stages are about to be named, so a name that is there now can only be a mistake.
  const auto names_placement = [](const auto& entry) { return !entry.placement().empty(); };
  if (std::ranges::any_of(file.job.input(), names_placement) ||
      std::ranges::any_of(file.job.variable(), names_placement) ||
      std::ranges::any_of(file.job.op(), names_placement)) {
    return Import(file, {}).status();
  }
  return MeshAnnotator(file, mesh, hardware, like, options).Run();
}

absl::Status AnnotateRecomputation(JobFile& file, bool recompute, const Hardware& hardware,
                                   bool only_cheap) {
  proto::Job& job = file.job;
  if (recompute && std::ranges::any_of(job.op(), &proto::Op::recompute)) return absl::OkStatus();
  std::vector<bool> marks(job.op_size());
  if (recompute) {
    TROUPE_ASSIGN_OR_RETURN(const Graph graph, BareGraph(file));
    marks = only_cheap ? ChooseCheapRecomputed(graph, job.op_size())
                       : ChooseRecomputed(ProfileOps(graph, job.op_size(), hardware));
  }
  for (int op = 0; op < job.op_size(); ++op) job.mutable_op(op)->set_recompute(marks[op]);
  return absl::OkStatus();
}

}  // namespace troupe
