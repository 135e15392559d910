#include "job/search/estimate.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "job/kinds/layers.h"
#include "job/kinds/products.h"
#include "job/kinds/step.h"
#include "job/ops/registry.h"
#include "job/optimizers/groups.h"
#include "job/passes/autograd.h"
#include "job/passes/recompute.h"
#include "job/search/cuts.h"

namespace troupe {
namespace {

double Real(int64_t number) { return static_cast<double>(number); }

// Of the forward pass's activations that the backward pass reads.
double SavedBytes(Graph graph) {
  if (graph.metrics.empty() || !AddGradients(graph).ok()) return 0;
  Recompute(graph);
  const std::vector<int> producers = Producers(graph);
  const std::vector<bool> from_data = DependsOn(graph, ops::kInput);
  std::set<ValueId> saved;
  for (const Node& node : graph.nodes) {
    for (ValueId input : node.role == Role::kBackward ? node.inputs : ValueIds()) {
      if (graph.nodes[producers[input]].role != Role::kForward || !from_data[input]) continue;
      while (DefinitionOf(graph.nodes[producers[input]]).storage == OpDefinition::Storage::kView)
        input = graph.nodes[producers[input]].inputs[0];
      saved.insert(input);
    }
  }
  double bytes = 0;
  for (const ValueId value : saved) bytes += Real(graph.type(value).bytes());
  return bytes;
}

}  // namespace

struct Estimator::Case {
  enum Recomputation : uint8_t { kNone, kCheap, kAll };

  Mesh mesh;
  int zero = 0;
  double micro_batches = 1;
  double chunks = 1;
  Recomputation recomputation = kNone;
  bool defers = false;
  double share = 1;  // Of the step's tokens, that one micro-batch has on one rank.
  int64_t ranks_per_host = 1;

  double stages() const { return Real(mesh.pipeline); }
  double tensor() const { return Real(mesh.tensor); }
  // The ranks among which ZeRO shards.
  int64_t sharers() const { return mesh.data * mesh.expert * mesh.context; }
  // Of a group whose members lie `stride` ranks apart.
  int64_t OnHost(int64_t stride) const { return std::max<int64_t>(1, ranks_per_host / stride); }
};

absl::StatusOr<Estimator> Estimator::Of(const JobFile& file, const Hardware& hardware,
                                        DeviceKind device) {
  TROUPE_ASSIGN_OR_RETURN(const Graph graph, BareGraph(file));
  const proto::Job& job = file.job;
  Estimator estimator;
  estimator.hardware_ = hardware;
  estimator.overlaps_ = device == DeviceKind::kCuda;
  estimator.train_ = job.train();
  estimator.trains_ = job.has_train();
  if (job.input_size() > 0) estimator.batch_ = job.input(0).shape(0);
  if (job.train().precision() == proto::Train::BF16) estimator.width_ = 0.5;
  estimator.ops_ = ProfileOps(graph, job.op_size(), hardware);
  for (const VariableGroup& group :
       job.has_train() ? GroupsOf(job.train()) : std::vector<VariableGroup>()) {
    estimator.optimizer_states_ =
        std::max(estimator.optimizer_states_, Real(std::ssize(group.rule->state_names())));
  }
  estimator.AddNodes(graph);
  if (job.has_train()) estimator.AddSavedBytes(graph);
  return estimator;
}

void Estimator::AddNodes(const Graph& graph) {
  for (const Variable& variable : graph.variables) {
    const double bytes =
        Real(graph.type(variable.value).bytes()) / (variable.stored_as_bf16 ? 2 : 1);
    (variable.trained ? trained_bytes_ : frozen_bytes_) += bytes;
    largest_variable_bytes_ = std::max(largest_variable_bytes_, bytes);
  }
  const std::vector<bool> from_data = DependsOn(graph, ops::kInput);
  for (const Node& node : graph.nodes) {
    const OpDefinition& definition = DefinitionOf(node);
    if (!definition.sharding || definition.storage == OpDefinition::Storage::kView) continue;
    double activations = 0;
    double weights = 0;
    std::vector<Shape> shapes;
    for (const auto* values : {&node.inputs, &node.outputs}) {
      for (const ValueId value : *values) {
        const double bytes = Real(graph.type(value).bytes());
        (from_data[value] ? activations : weights) += bytes;
        if (from_data[value])
          largest_activation_bytes_ = std::max(largest_activation_bytes_, bytes);
        shapes.push_back(graph.shape(value));
      }
    }
    ++kernels_[{node.op.name(), definition.flops ? definition.flops(node.op, shapes) : 0,
                activations, weights}];
    if (node.Is(ops::kAttention)) {
      ++attentions_;
      attention_bytes_ += activations;
      key_heads_ = shapes[1][1];
    } else if (node.Is(ops::kRoutedMatmul)) {
      ++routed_products_;
      expert_bytes_ += weights;
      experts_ = shapes[1][0];
    }
  }
  // A place counts once, however many light ops follow it.
  std::vector<int64_t> narrow;
  double seconds_since = 0;
  double all_seconds = 0;
  for (const OpProfile& op : ops_) all_seconds += op.seconds;
  for (const OpProfile& op : ops_) {
    if (op.crossing_activations == 1 && seconds_since * Real(std::ssize(ops_)) > all_seconds) {
      narrow.push_back(op.crossing_bytes);
      seconds_since = 0;
    }
    seconds_since += op.seconds;
  }
  std::ranges::sort(narrow);
  narrow_places_ = std::ssize(narrow);
  narrow_bytes_ = narrow.empty() ? largest_activation_bytes_ : Real(narrow[narrow.size() / 2]);
}

void Estimator::AddSavedBytes(const Graph& graph) {
  saved_bytes_[Case::kNone] = SavedBytes(graph);
  const std::vector<bool> all = ChooseRecomputed(ops_);
  checkpoints_ = Real(std::ranges::count(all, false) + 1);
  for (const auto& [kind, marks] :
       {std::pair(Case::kCheap, ChooseCheapRecomputed(graph, static_cast<int>(ops_.size()))),
        {Case::kAll, all}}) {
    Graph marked = graph;
    for (Node& node : marked.nodes)
      node.recompute = node.origin < marks.size() && marks[node.origin];
    saved_bytes_[kind] = SavedBytes(std::move(marked));
  }
}

// The slowest chunk's time over the mean.
double Estimator::Imbalance(int64_t chunks) {
  const auto [known, added] = imbalances_.try_emplace(chunks, 1);
  if (!added || chunks == 1 || chunks > std::ssize(ops_)) return known->second;
  std::vector<double> seconds(chunks);
  double total = 0;
  const std::vector<int> cut = CutIntoStages(ops_, static_cast<int>(chunks), hardware_);
  for (size_t op = 0; op < ops_.size(); ++op) {
    seconds[cut[op]] += ops_[op].seconds;
    total += ops_[op].seconds;
  }
  return known->second = total > 0 ? std::ranges::max(seconds) * Real(chunks) / total : 1;
}

// Of all stages for one micro-batch.
double Estimator::ComputeSeconds(const Case& each) const {
  double products = 0;
  double light = 0;
  for (const auto& [kernel, count] : kernels_) {
    const auto& [kind, flops, activations, weights] = kernel;
    // With fewer heads than ranks, every rank does all of attention.
    const bool stays_whole = kind == ops::kAttention.name() && key_heads_ < each.mesh.tensor;
    const double parts = stays_whole ? 1 : each.tensor();
    (flops > 0 ? products : light) +=
        count * hardware_.KernelSeconds(
                    kind, flops * each.share / parts,
                    (activations * each.share + (flops > 0 ? weights : 0)) * width_ / parts);
  }
  // Fusion saves about half of the light ops' traffic.
  light /= 2;
  if (!trains_) return products + light;
  return products * (each.recomputation == Case::kAll ? 4 : 3) +
         light * (each.recomputation == Case::kNone ? 3 : 4);
}

// The same for the collectives in each layer, which nothing hides.
double Estimator::LayerTrafficSeconds(const Case& each) const {
  const Mesh& mesh = each.mesh;
  const double passes = !trains_ ? 1 : each.recomputation == Case::kAll ? 3 : 2;
  const auto ring = [&](double bytes, int64_t members, int64_t stride) {
    if (members == 1) return 0.0;
    return hardware_.CollectiveSeconds(bytes * Real(members - 1) / Real(members), members,
                                       each.OnHost(stride));
  };
  // A sum is scattered, and its result gathered.
  const auto both_ways = [&](double bytes, int64_t members, int64_t stride) {
    return ring(bytes * (train_.bf16_on_the_wire() ? width_ : 1), members, stride) +
           ring(bytes * width_, members, stride);
  };
  const double residual = narrow_bytes_ * each.share;
  const double heads = attention_bytes_ / std::max(attentions_, 1.0) * each.share / each.tensor();
  const double regathers = each.recomputation == Case::kCheap ? 0.3 : 0;
  return (passes + regathers) * Real(narrow_places_) * both_ways(residual, mesh.tensor, 1) +
         passes * 4 * attentions_ * ring(heads * width_ / 4, mesh.context, mesh.tensor) +
         3 * routed_products_ / 2 *
             both_ways(residual * Real(mesh.expert), mesh.expert, mesh.tensor * mesh.context);
}

// Of one rank in a step: reducing gradients, and gathering variables.
double Estimator::WeightTrafficSeconds(const Case& each) const {
  const Mesh& mesh = each.mesh;
  const double experts = std::min(expert_bytes_, trained_bytes_);
  const double bytes =
      (trained_bytes_ - experts + experts / Real(mesh.expert)) / each.tensor() / each.stages();
  const auto ring = [&](double sent, int64_t members, int64_t stride) {
    if (members == 1) return 0.0;
    return hardware_.CollectiveSeconds(sent * Real(members - 1) / Real(members), members,
                                       each.OnHost(stride));
  };
  const double scatters = each.zero >= 2 ? each.micro_batches : 1;
  const double gathers = each.zero == 3 ? 2 * each.micro_batches : 1;
  return (scatters + gathers * (each.zero == 0 ? 1 : width_)) *
             ring(bytes, each.sharers(), mesh.tensor) +
         2 * ring(bytes / Real(each.sharers()), mesh.replica, mesh.tensor * each.sharers());
}

double Estimator::StateBytes(const Case& each) const {
  const double parts = each.tensor() * each.stages();
  const double experts = std::min(expert_bytes_, trained_bytes_);
  // It is often an embedding table, which tensor parallelism may leave whole and no stage shares.
  const double largest = largest_variable_bytes_;
  const double uneven = each.stages() > 1 ? std::min(largest, trained_bytes_ / 2) : 0;
  const double whole =
      (trained_bytes_ - uneven - experts + experts / Real(each.mesh.expert)) / parts + uneven;
  const double shard = ((trained_bytes_ - uneven) / parts + uneven) / Real(each.sharers());
  const double copy = width_ < 1 ? width_ : 0;
  const double frozen = frozen_bytes_ / parts;
  if (each.zero == 0) return frozen + whole * (2 + optimizer_states_ + copy);
  const bool keeps_gradients = each.zero == 1 && each.micro_batches > 1;
  return frozen + shard * (2 + optimizer_states_ + copy) + (keeps_gradients ? whole : 2 * largest) +
         (each.zero < 3 ? whole : 3 * largest) * width_;
}

double Estimator::ActivationBytes(const Case& each) const {
  // Tensor parallelism leaves what it gathers whole, and BF16 leaves the residual stream in F32.
  const double gathered =
      each.recomputation == Case::kNone ? Real(narrow_places_) * narrow_bytes_ : 0;
  const double stored = each.share * (1 + 3 * width_) / 4;
  const double kept = std::max(saved_bytes_[each.recomputation] - gathered, 0.0) / each.tensor() +
                      std::min(gathered, saved_bytes_[each.recomputation]);
  const double in_flight = std::min(each.micro_batches, each.stages() * (1.5 - 0.5 / each.chunks)) *
                           (each.defers ? 1.2 : 1);
  // Weight gradients that wait keep all that was recomputed for them.
  const double segments =
      each.defers ? each.stages() : std::max(checkpoints_, each.stages() * each.chunks);
  const double segment =
      each.recomputation == Case::kAll ? saved_bytes_[Case::kNone] / segments : 0;
  return stored *
         (kept / each.stages() * in_flight + (segment + largest_activation_bytes_) / each.tensor());
}

Estimate Estimator::operator()(const Strategy& strategy) {
  Case each = {.mesh = strategy.mesh.value_or(Mesh()),
               .zero = strategy.zero.value_or(train_.zero()),
               .ranks_per_host = hardware_.ranks_per_host};
  const int64_t count =
      std::max<int64_t>(strategy.micro_batches.value_or(train_.micro_batches()), 1);
  const int64_t chunks =
      strategy.chunks.value_or(strategy.schedule == PipelineSchedule::kInterleaved ? 2 : 1);
  each.micro_batches = Real(count);
  each.chunks = each.mesh.pipeline > 1 ? Real(chunks) : 1;
  if (strategy.recompute.value_or(false))
    each.recomputation = strategy.only_cheap ? Case::kCheap : Case::kAll;
  each.defers = strategy.schedule == PipelineSchedule::kZeroBubble;
  const int64_t rows = DivideRoundingUp(DivideRoundingUp(batch_, count), each.mesh.batch_parts());
  each.share = Real(rows) / Real(batch_) / Real(each.mesh.context);

  const double whole = ComputeSeconds(each) + LayerTrafficSeconds(each);
  const double slowest =
      whole / each.stages() * Imbalance(each.mesh.pipeline * std::llround(each.chunks));
  const double transfer =
      each.mesh.pipeline == 1
          ? 0
          : hardware_.CollectiveSeconds(narrow_bytes_ * each.share / each.tensor(), 2, 1);
  const double bubble =
      whole / each.stages() * (each.stages() - 1) / each.chunks * (each.defers ? 0.5 : 1);
  const double busy = each.micro_batches * (slowest + 2 * each.chunks * transfer);
  const double traffic = WeightTrafficSeconds(each);
  // Traffic that comes once a step overlaps only the first and the last micro-batch.
  const double hidden = !overlaps_ ? 0 : 0.8 * std::min(traffic, each.zero >= 2 ? busy : slowest);
  const double state = StateBytes(each);
  const double updated =
      trained_bytes_ / each.tensor() / each.stages() / Real(each.zero > 0 ? each.sharers() : 1);
  const double update = updated * (4 + 2 * optimizer_states_) / hardware_.memory_bytes;
  return {busy + bubble + traffic - hidden + update, state + ActivationBytes(each)};
}

}  // namespace troupe
