#include "job/compile.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "job/fusion/fusion.h"
#include "job/graph/loop.h"
#include "job/passes/autograd.h"
#include "job/passes/buckets.h"
#include "job/passes/choose_layouts.h"
#include "job/passes/expand.h"
#include "job/passes/held_out.h"
#include "job/passes/import.h"
#include "job/passes/joint_products.h"
#include "job/passes/micro_batch.h"
#include "job/passes/optimizer.h"
#include "job/passes/own_rows.h"
#include "job/passes/precision.h"
#include "job/passes/prune.h"
#include "job/passes/recompute.h"
#include "job/passes/reduce_gradients.h"
#include "job/passes/results.h"
#include "job/passes/shard_variables.h"
#include "job/passes/unflatten_losses.h"
#include "job/passes/verify.h"
#include "job/schedule/chunks.h"
#include "job/schedule/phases.h"
#include "job/schedule/timetable.h"

namespace troupe {
namespace {

// Runs passes, each followed by the verifier, until one fails. A pass returns nothing, a status, or
// whether it changed the graph, which may come in a StatusOr. The verifier skips one that did not.
class Passes {
 public:
  explicit Passes(absl::StatusOr<Graph> imported, PassObserver observer = nullptr)
      : graph_(std::move(imported)), observer_(std::move(observer)) {
    Run("import", [](Graph&) {});
  }

  template <typename Pass, typename... Arguments>
  void Run(std::string_view name, Pass pass, const Arguments&... arguments) {
    if (!graph_.ok()) return;
    absl::StatusOr<bool> changed = true;
    using Result = decltype(pass(*graph_, arguments...));
    if constexpr (std::is_same_v<Result, absl::Status>) {
      if (absl::Status status = pass(*graph_, arguments...); !status.ok()) changed = status;
    } else if constexpr (std::is_void_v<Result>) {
      pass(*graph_, arguments...);
    } else {
      changed = pass(*graph_, arguments...);
    }
    absl::Status status = changed.status();
    if (status.ok() && observer_) observer_(name, *graph_);
    if (status.ok() && *changed) status = Verify(*graph_, name, &verified_);
    if (!status.ok()) graph_ = status;
  }

  absl::StatusOr<Graph> Finish() && { return std::move(graph_); }

 private:
  absl::StatusOr<Graph> graph_;
  PassObserver observer_;
  VerifiedNodes verified_;
};

// For a job that is sound with its own batch.
absl::StatusOr<Graph> ImportForward(const JobFile& file, int ranks, int64_t rows) {
  absl::StatusOr<Graph> graph = Import(file, {.ranks = ranks, .evaluation_rows = rows});
  if (graph.ok()) return graph;
  return Refusal(graph.status().message(), " (to evaluate or generate with a batch of ", rows,
                 "; write the batch axis as -1)");
}

bool InAllBlocks(Graph& graph, bool (*pass)(Graph&)) {
  bool changed = false;
  ForEachBlock(graph, [&](Graph& block) { changed |= pass(block); });
  return changed;
}

bool ExpandAllBlocks(Graph& graph) { return InAllBlocks(graph, ExpandOps); }

// Rewrites the model so that the splits which its annotations ask for can pass through it.
void MakeWayForSplits(Passes& passes) {
  passes.Run("joint products", SeparateSplitProducts);
  passes.Run("unflatten losses", UnflattenLosses);
}

void LayOut(Passes& passes) {
  passes.Run("choose layouts", ChooseLayouts);
  passes.Run("own rows", KeepOwnRows);
}

absl::StatusOr<Graph> ImportEvaluation(const JobFile& file, int ranks, int64_t rows) {
  Passes passes(ImportForward(file, ranks, rows));
  MakeWayForSplits(passes);
  passes.Run("expand", ExpandAllBlocks);
  passes.Run("prune", Prune);
  passes.Run("accuracy", AddAccuracy);
  return std::move(passes).Finish();
}

absl::StatusOr<int64_t> EvaluationBatch(const JobFile& file) {
  const proto::Input& first = file.job.input(0);
  for (const proto::Input& input : file.job.input()) {
    if (input.shape(0) == first.shape(0)) continue;
    return Refusal(file.name, ": evaluation: inputs '", first.name(), "' and '", input.name(),
                   "' must have one batch size, not ", first.shape(0), " and ", input.shape(0));
  }
  return std::max<int64_t>(1,
                           first.shape(0) / std::max<int64_t>(1, file.job.train().micro_batches()));
}

bool StoreVariablesAsUpdated(Graph& graph, Gathering gathering) {
  std::vector<Layout> stored;
  stored.reserve(graph.variables.size());
  for (const Variable& variable : graph.variables) {
    stored.push_back(graph.layout(variable.trained ? variable.gradient : variable.value));
  }
  return ShardVariables(graph, stored, gathering);
}

bool StoreVariablesAs(Graph& graph, const StoredAs& stored_as) {
  std::vector<Layout> stored;
  stored.reserve(graph.variables.size());
  for (const Variable& variable : graph.variables) {
    Layout& layout = stored.emplace_back(graph.layout(variable.value));
    if (const Sbps* sbp = stored_as(variable.names[0])) layout.sbp = *sbp;
  }
  return ShardVariables(graph, stored, Gathering::kEachPass);
}

// Whether ZeRO's collectives go in buckets, and its gathers overlap the next forward pass. A CPU's
// cores do the copying that both take, so what it shards unasked is gathered in place instead.
bool OverlapsZero(const proto::Job& job, const Target& target) {
  return job.train().zero() > 0 || target.device == DeviceKind::kCuda;
}

Packing PackingOf(const proto::Job& job, const Target& target) {
  if (!OverlapsZero(job, target)) return Packing::kNone;
  return job.train().zero() > 1 ? Packing::kSmallBuckets : Packing::kFewBuckets;
}

// What every kind of step ends with, once its layouts and results are in place.
void ChooseKernels(Passes& passes, const proto::Job& job, const Target& target) {
  const auto fuse = [&](std::string_view name, bool (*pass)(Graph&)) {
    if (target.one_op_per_actor) return;
    passes.Run(name, [&](Graph& graph) { return InAllBlocks(graph, pass); });
  };
  fuse("heads in place", ReadHeadsInPlace);
  fuse("cross-entropy", MergeCrossEntropy);
  const bool on_gpu = target.device == DeviceKind::kCuda;
  const bool rounds = job.train().precision() != proto::Train::F32;
  if (rounds) fuse("pad classes", PadClasses);
  if (rounds || !on_gpu) fuse("channels last", StoreChannelsLast);
  passes.Run("precision", ChoosePrecision, job, target.device);
  // On a CPU the arithmetic would cost more than the memory that it saves.
  if (on_gpu) fuse("rematerialise", Rematerialize);
  passes.Run("phases", AssignPhases);
  fuse("neighbours", FuseNeighbours);
  if (on_gpu) fuse("column sums", FuseColumnSums);
  fuse("chunk heads", ChunkHeads);
  fuse("overwrite", OverwriteSpareInputs);
  fuse("accumulate", AccumulateInProducts);
  if (job.train().precision() == proto::Train::BF16) fuse("BF16 copies", UpdateBF16Copies);
  passes.Run("buckets", FillBuckets, PackingOf(job, target));
  if (on_gpu) passes.Run("background", MoveToBackground);
  passes.Run("timetable", MakeTimetable, job, target.device);
}

}  // namespace

absl::StatusOr<Graph> CompileStep(const JobFile& file, int ranks, const Target& target,
                                  const PassObserver& observer) {
  const proto::Train& train = file.job.train();
  const bool trains = file.job.has_train();
  Passes passes(Import(file, {.ranks = ranks}), observer);
  MakeWayForSplits(passes);
  if (trains) {
    if (train.micro_batches() > 1) passes.Run("chunks", AssignChunks);
    passes.Run("autograd", AddGradients);
    passes.Run("recompute", Recompute);
  }
  passes.Run("prune", Prune);
  passes.Run("micro-batch", SplitIntoMicroBatches, train.micro_batches(), train.two_pass());
  passes.Run("expand", ExpandAllBlocks);
  passes.Run("prune", Prune);
  LayOut(passes);
  passes.Run("outputs", AddOutputs);
  if (trains) {
    passes.Run("reduce gradients", [&](Graph& graph) {
      ReduceGradients(graph, train.zero(), ShardedByDefault(file.job, target.device));
    });
    if (train.zero() == 3) {
      passes.Run("shard variables", StoreVariablesAsUpdated, Gathering::kEachPass);
    } else if (OverlapsZero(file.job, target) && !target.shares_variables) {
      passes.Run("shard variables", StoreVariablesAsUpdated, Gathering::kOnceAStep);
    }
    passes.Run("gradient norms", AddGradientNorms);
  }
  passes.Run("summary and updates", [&](Graph& graph) {
    const ValueId summary = AddSummary(graph);
    return trains ? AddUpdates(graph, file.job, summary) : absl::OkStatus();
  });
  ChooseKernels(passes, file.job, target);
  return std::move(passes).Finish();
}

absl::StatusOr<Graph> CompileForward(const JobFile& file, int ranks, const StoredAs& stored_as,
                                     const Target& target) {
  Passes passes(Import(file, {.ranks = ranks, .forward_only = true}));
  MakeWayForSplits(passes);
  passes.Run("expand", ExpandAllBlocks);
  passes.Run("prune", Prune);
  LayOut(passes);
  passes.Run("outputs", AddOutputs);
  passes.Run("shard variables", StoreVariablesAs, stored_as);
  passes.Run("summary", AddSummary);
  ChooseKernels(passes, file.job, target);
  return std::move(passes).Finish();
}

absl::StatusOr<Evaluation> CompileEvaluation(const JobFile& file, const Graph& training,
                                             int64_t rows, const Target& target) {
  const auto ranks = static_cast<int>(training.all_ranks->ranks().size());
  TROUPE_ASSIGN_OR_RETURN(const int64_t batch, EvaluationBatch(file));
  std::map<std::string, const Sbps*> layouts;
  for (const Variable& variable : training.variables)
    layouts[variable.names[0]] = &training.layout(variable.value).sbp;
  const StoredAs as_in_training = [&](const std::string& name) { return layouts.at(name); };
  Evaluation evaluation;
  const auto add = [&](Passes passes, Evaluation::Part part) {
    LayOut(passes);
    passes.Run("shard variables", StoreVariablesAs, as_in_training);
    passes.Run("summary", AddSummary);
    ChooseKernels(passes, file.job, target);
    TROUPE_ASSIGN_OR_RETURN(part.graph, std::move(passes).Finish());
    evaluation.parts.push_back(std::move(part));
    return absl::OkStatus();
  };

  const absl::StatusOr<Graph> whole = ImportEvaluation(file, ranks, rows);
  if (!whole.ok() && rows % batch == 0) {
    // A job that spells out its batch size says nothing about a larger batch.
    const absl::StatusOr<Graph> one_batch = ImportEvaluation(file, ranks, batch);
    TROUPE_RETURN_IF_ERROR(add(Passes(one_batch), {.rows = batch, .slices = rows / batch}));
    if (one_batch->metrics.back().name != kLossWeight) {
      evaluation.notice = absl::StrCat(
          "the held-out loss is the mean of its batches' losses, and may depend on the batch "
          "size: ",
          whole.status().message());
    }
    return evaluation;
  }
  TROUPE_RETURN_IF_ERROR(whole.status());
  if (rows <= batch) {
    TROUPE_RETURN_IF_ERROR(add(Passes(whole), {.rows = rows}));
    return evaluation;
  }

  TROUPE_ASSIGN_OR_RETURN(const HeldOutSplit split, HeldOutSplit::Of(*whole, rows));
  for (const HeldOutSplit::Sum& sum : split.sums()) evaluation.sums.push_back(sum.type);
  const auto add_slices = [&](int sweep, Evaluation::Part part) {
    for (int sum = 0; sum < split.sums().size(); ++sum) {
      if (split.sums()[sum].sweep == sweep) part.sums.push_back(sum);
    }
    Passes passes(whole);
    passes.Run("slice", [&](Graph& graph) {
      return split.Slice(graph, sweep, part.rows, file.job.input_size());
    });
    return add(std::move(passes), std::move(part));
  };
  for (int sweep = 0; sweep < split.sweeps(); ++sweep) {
    TROUPE_RETURN_IF_ERROR(add_slices(sweep, {.rows = batch, .slices = rows / batch}));
    // The rest has a smaller graph of its own, so that nothing is padded or dropped.
    if (const int64_t rest = rows % batch; rest > 0) {
      TROUPE_RETURN_IF_ERROR(add_slices(sweep, {.first_row = rows - rest, .rows = rest}));
    }
  }
  TROUPE_RETURN_IF_ERROR(add_slices(split.sweeps(), {.rows = 1}));
  return evaluation;
}

absl::StatusOr<Graph> CompileDecoder(const JobFile& file, int ranks, const Sampling& sampling,
                                     const Target& target, const PassObserver& observer) {
  Passes passes(ImportForward(file, ranks, 1), observer);
  MakeWayForSplits(passes);
  passes.Run("expand", ExpandAllBlocks);
  passes.Run("decode", MakeDecoder, sampling);
  passes.Run("prune", Prune);
  LayOut(passes);
  passes.Run("outputs", AddOutputs);
  passes.Run("summary", AddSummary);
  ChooseKernels(passes, file.job, target);
  return std::move(passes).Finish();
}

}  // namespace troupe
