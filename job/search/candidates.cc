#include "job/search/candidates.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "job/search/annotate.h"

namespace troupe {
namespace {

std::vector<int64_t> Divisors(int64_t number, int64_t most) {
  std::vector<int64_t> divisors;
  for (int64_t divisor = 1; divisor <= std::min(number, std::max<int64_t>(most, 1)); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

std::vector<Mesh> Meshes(int64_t ranks, int64_t ranks_per_host, int64_t ops,
                         const Estimator& model) {
  constexpr int64_t kMostContext = 64;
  std::vector<Mesh> meshes;
  for (const int64_t pipeline :
       Divisors(ranks, std::min(ops, std::max<int64_t>(model.narrow_places(), 4)))) {
    // Tensor parallelism talks in every layer, so it stays within a host.
    for (const int64_t tensor : Divisors(ranks / pipeline, ranks_per_host)) {
      const int64_t rest = ranks / pipeline / tensor;
      for (const int64_t context : Divisors(rest, model.key_heads() > 0 ? kMostContext : 1)) {
        for (const int64_t expert : Divisors(rest / context, model.experts())) {
          const int64_t data = rest / context / expert;
          meshes.push_back({data, tensor, pipeline, context, expert});
          // ZeRO within each host, and copies across hosts.
          const int64_t within = std::gcd(data, ranks_per_host / (tensor * context * expert));
          if (within > 1 && within < data)
            meshes.push_back({within, tensor, pipeline, context, expert, data / within});
        }
      }
    }
  }
  return meshes;
}

// About a factor of two apart, with a sample left for each rank that splits the batch.
std::vector<int64_t> MicroBatchCounts(const proto::Job& job, int64_t batch_parts) {
  constexpr int64_t kMostTried = 256;
  int64_t batch = 0;
  for (const proto::Input& input : job.input()) batch = std::gcd(batch, input.shape(0));
  std::vector<int64_t> counts;
  for (int64_t count = std::clamp<int64_t>(batch / batch_parts, 1, kMostTried); count >= 1;
       --count) {
    if (batch % count == 0 && (counts.empty() || 2 * count <= counts.back() || count == 1))
      counts.push_back(count);
  }
  std::ranges::reverse(counts);
  return counts;
}

// Replaces each strategy by those that vary(strategy, add) adds.
template <typename Vary>
void VaryEach(std::vector<Strategy>& strategies, Vary vary) {
  for (Strategy& strategy : std::exchange(strategies, {}))
    vary(strategy, [&] { strategies.push_back(strategy); });
}

}  // namespace

std::vector<Strategy> Candidates(const proto::Job& job, const Strategy& fixed, int ranks,
                                 int ranks_per_host, const Estimator& model) {
  std::vector<Strategy> all = {fixed};
  if (job.placement().empty()) {
    VaryEach(all, [&](Strategy& strategy, const auto& add) {
      for (const Mesh& mesh : Meshes(ranks, ranks_per_host, job.op_size(), model)) {
        strategy.mesh = mesh;
        // Only a mesh with few axes can suit a job that has an SBP of its own.
        if (AcceptsMesh(job, mesh)) add();
      }
    });
  }
  if (!job.has_train()) return all;
  const proto::Train& train = job.train();
  // Batch norm's statistics span a micro-batch, so its answer would change with their number.
  if (!fixed.micro_batches && train.micro_batches() == 0 &&
      std::ranges::none_of(job.op(), &proto::Op::has_batch_norm)) {
    VaryEach(all, [&](Strategy& strategy, const auto& add) {
      for (const int64_t count :
           MicroBatchCounts(job, strategy.mesh.value_or(Mesh()).batch_parts())) {
        strategy.micro_batches = count;
        add();
      }
    });
  }
  const auto repeats = [&](const Strategy& strategy) {
    return strategy.micro_batches.value_or(train.micro_batches()) > 1;
  };
  VaryEach(all, [&](Strategy& strategy, const auto& add) {
    const std::optional<Mesh>& mesh = strategy.mesh;
    if (fixed.zero || train.has_zero() || (mesh && mesh->batch_parts() * mesh->context == 1))
      return add();
    for (const int stage : {0, 1, 2, 3}) {
      strategy.zero = stage;
      if ((stage != 2 || repeats(strategy)) && (stage >= 2 || !mesh || mesh->replica == 1)) add();
    }
  });
  VaryEach(all, [&](Strategy& strategy, const auto& add) {
    add();
    if (!strategy.mesh || strategy.mesh->pipeline == 1 || !repeats(strategy) || fixed.schedule ||
        fixed.chunks || train.has_pipeline()) {
      return;
    }
    using enum PipelineSchedule;
    for (const auto& [schedule, chunks] :
         {std::pair(kZeroBubble, 1), {kInterleaved, 2}, {kZeroBubble, 2}, {kInterleaved, 4}}) {
      strategy.schedule = schedule;
      if (chunks > 1) strategy.chunks = chunks;
      if (chunks * strategy.mesh->pipeline <= model.narrow_places()) add();
    }
  });
  if (fixed.recompute || std::ranges::any_of(job.op(), &proto::Op::recompute)) return all;
  VaryEach(all, [&](Strategy& strategy, const auto& add) {
    add();
    strategy.recompute = true;
    for (const bool only_cheap : {true, false}) {
      strategy.only_cheap = only_cheap;
      add();
    }
  });
  return all;
}

}  // namespace troupe
