// Attention a tile of scores at a time, with a running softmax (Dao et al., "FlashAttention",
// 2022).

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <optional>

#include "job/kinds/device_kind.h"
#include "job/kinds/layers.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/key_filter.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/attention_geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/attention.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/math-inl.h"
#include "runtime/cpu/query_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

constexpr int64_t kThreadWorkspaceBytes = WorkspaceBytes(DeviceKind::kCpu, 1);

void MultiplyTiles(int64_t keys, const Tile& factors, Tile& tile) {
  ForEachVector(0, keys * kQueryBlock, [&](auto lanes) {
    lanes.Store(hn::Mul(lanes.Load(tile.data()), lanes.Load(factors.data())), tile.data());
  });
}

void ScaleRows(const PerQuery& factors, int64_t count, Rows rows) {
  for (int64_t query = 0; query < count; ++query) {
    const Floats factor = Splat(factors[query]);
    float* row = rows[query];
    ForEachVector(0, rows.width,
                  [&](auto lanes) { lanes.Store(hn::Mul(lanes.Load(row), factor), row); });
  }
}

// Each query's largest score so far, and its sum of exp(score - largest).
struct RunningSoftmax {
  PerQuery largest;
  PerQuery sum = {};

  explicit RunningSoftmax(float sink) {
    largest.fill(std::max(sink, hwy::LowestValue<float>()));
    sum.fill(std::exp(sink - largest[0]));
  }

  // Turns scores into weights, and returns the factors that bring earlier weights to their scale.
  PerQuery Add(int64_t keys, Tile& tile) {
    PerQuery corrections;
    ForEachVector(0, kQueryBlock, [&](auto lanes) {
      const Floats before = lanes.Load(largest.data());
      Floats after = before;
      for (int64_t key = 0; key < keys; ++key) {
        after = hn::Max(after, lanes.Load(&tile[key * kQueryBlock]));
      }
      Floats added = Splat(0.0F);
      for (int64_t key = 0; key < keys; ++key) {
        const Floats weight = Exponential(hn::Sub(lanes.Load(&tile[key * kQueryBlock]), after));
        lanes.Store(weight, &tile[key * kQueryBlock]);
        added = hn::Add(added, weight);
      }
      const Floats correction = Exponential(hn::Sub(before, after));
      lanes.Store(correction, corrections.data());
      lanes.Store(after, largest.data());
      lanes.Store(hn::MulAdd(lanes.Load(sum.data()), correction, added), sum.data());
    });
    return corrections;
  }
};

// The queries of a block that see no key and give the mean of the values instead.
struct Blindness {
  PerQuery weights = {};  // Of every key. 0 for the other queries.
  bool any = false;

  Blindness(const AttentionGeometry& geometry, const QueryBlock& block, const float* log_sum_exp) {
    for (int64_t query = 0; geometry.blind_mean && query < block.size(); ++query) {
      if (log_sum_exp[query] != -kInfinity) continue;
      weights[query] = 1 / static_cast<float>(geometry.keys);
      any = true;
    }
  }

  void Fill(Tile& tile) const {
    for (int64_t key = 0; key < kKeyBlock; ++key)
      std::ranges::copy(weights, &tile[key * kQueryBlock]);
  }
};

// A query that sees no key has no weights, and gives zeros.
float Normalizer(float sum) { return sum == 0 ? 0 : 1 / sum; }

void Forward(const AttentionGeometry& geometry, const Launch& launch, const QueryBlock& block,
             float* scratch) {
  const Rows k = block.AsKeys(launch.inputs[1]);
  const Rows v = block.AsValues(launch.inputs[2]);
  const Rows y = block.AsResults(launch.outputs[0]);
  float* log_sum_exp = launch.Output<float>(1) + block.query_row();
  float* q_transposed = scratch;
  block.Transpose(block.AsQueries(launch.inputs[0]), geometry.scale, q_transposed);

  RunningSoftmax softmax(block.Sink(launch));
  HWY_ALIGN Tile weights;
  HWY_ALIGN Tile dropout;
  bool started = false;
  block.ForEachTile([&](int64_t key, int64_t keys) {
    block.Pair(k.From(key), keys, q_transposed, weights);
    if (geometry.soft_cap != 0) block.Cap(keys, weights, nullptr);
    block.Mask(key, keys, weights);
    const PerQuery corrections = softmax.Add(keys, weights);
    if (started) ScaleRows(corrections, block.size(), y);
    if (geometry.dropout.threshold != 0) {
      block.DrawDropout(launch, key, keys, dropout);
      MultiplyTiles(keys, dropout, weights);
    }
    block.SumOverKeys(weights, keys, v.From(key), y, started);
    started = true;
  });
  if (!started) y.Clear(block.size());

  PerQuery normalizers;
  for (int64_t query = 0; query < block.size(); ++query) {
    normalizers[query] = Normalizer(softmax.sum[query]);
    log_sum_exp[query] = softmax.largest[query] + std::log(softmax.sum[query]);
  }
  ScaleRows(normalizers, block.size(), y);

  const Blindness blind(geometry, block, log_sum_exp);
  if (!blind.any) return;
  blind.Fill(weights);
  block.ForEveryTile(
      [&](int64_t key, int64_t keys) { block.SumOverKeys(weights, keys, v.From(key), y, true); });
}

// For a block of one query, as in decoding, whose tile would be nearly all padding. Here a vector
// spans the width, and then the keys.
void ForwardAlone(const AttentionGeometry& geometry, const Launch& launch,
                  const QueryBlock& block) {
  const float* q = block.AsQueries(launch.inputs[0]).data;
  const Rows k = block.AsKeys(launch.inputs[1]);
  const Rows v = block.AsValues(launch.inputs[2]);
  const Rows y = block.AsResults(launch.outputs[0]);
  y.Clear(1);

  float largest = hwy::LowestValue<float>();
  float sum = 0;
  std::array<float, kKeyBlock> weights;
  block.ForEachTile([&](int64_t first_key, int64_t keys) {
    const float before = largest;
    for (int64_t i = 0; i < keys; ++i) {
      const float* key = k[first_key + i];
      Floats products = Splat(0.0F);
      ForEachVector(0, k.width, [&](auto lanes) {
        products = hn::MulAdd(lanes.Load(q), lanes.Load(key), products);
      });
      const float score = geometry.scale * hn::ReduceSum(FloatTag(), products);
      weights[i] = block.filter().MaySee(first_key + i) ? score : -kInfinity;
      largest = std::max(largest, weights[i]);
    }
    const double added = SumOver(0, keys, [&](auto lanes) {
      const Floats weight = Exponential(hn::Sub(lanes.Load(weights.data()), Splat(largest)));
      lanes.Store(weight, weights.data());
      return weight;
    });
    const float correction = std::exp(before - largest);
    sum = sum * correction + static_cast<float>(added);
    ScaleRows({correction}, 1, y);
    Multiply({1, v.width, keys, weights.data(), 0, 1, v[first_key], v.stride, y.data, 0, true});
  });
  ScaleRows({Normalizer(sum)}, 1, y);
  launch.Output<float>(1)[block.query_row()] = largest + std::log(sum);
}

// Turns scores into probabilities, and the probabilities' gradients into those of q k^T.
void SoftmaxGradient(int64_t keys, const PerQuery& log_sum_exp, const PerQuery& mean_gradient,
                     float scale, Tile& scores, Tile& gradients) {
  ForEachVector(0, kQueryBlock, [&](auto lanes) {
    const Floats shift = lanes.Load(log_sum_exp.data());
    const Floats mean = lanes.Load(mean_gradient.data());
    for (int64_t row = 0; row < keys * kQueryBlock; row += kQueryBlock) {
      const Floats probability = Exponential(hn::Sub(lanes.Load(&scores[row]), shift));
      const Floats centred = hn::Sub(lanes.Load(&gradients[row]), mean);
      lanes.Store(probability, &scores[row]);
      lanes.Store(hn::Mul(probability, hn::Mul(centred, Splat(scale))), &gradients[row]);
    }
  });
}

// Writes the block's rows of dq, and adds to its group's dk and dv.
void Backward(const AttentionGeometry& geometry, const Launch& launch, const QueryBlock& block,
              float* scratch) {
  const Rows dy = block.AsResults(launch.inputs[0]);
  const Rows q = block.AsQueries(launch.inputs[1]);
  const Rows k = block.AsKeys(launch.inputs[2]);
  const Rows v = block.AsValues(launch.inputs[3]);
  const Rows y = block.AsResults(launch.inputs[4]);
  const Rows dq = block.AsQueries(launch.outputs[0]);
  const Rows dk = block.AsKeys(launch.outputs[geometry.GradientOutput(1)]);
  const Rows dv = block.AsValues(launch.outputs[geometry.GradientOutput(2)]);
  float* q_transposed = scratch;
  float* dy_transposed = scratch + q.width * kQueryBlock;
  block.Transpose(q, geometry.scale, q_transposed);
  block.Transpose(dy, 1, dy_transposed);

  // Averaged under the probabilities, their gradient is dy . y, with or without dropout.
  PerQuery mean_gradient = {};
  PerQuery log_sum_exp = {};
  for (int64_t query = 0; query < block.size(); ++query) {
    mean_gradient[query] = static_cast<float>(SumOver(0, y.width, [&](auto lanes) {
      return hn::Mul(lanes.Load(dy[query]), lanes.Load(y[query]));
    }));
    // Kept finite, so that a query that sees no key has probabilities of 0 and not NaN.
    log_sum_exp[query] =
        std::max(launch.Input<float>(5)[block.query_row() + query], hwy::LowestValue<float>());
  }

  const bool drops = geometry.dropout.threshold != 0;
  const bool caps = geometry.soft_cap != 0;
  std::optional<Rows> dscores;
  if (geometry.dscores) {
    dscores = block.AsScores(launch.Output<float>(geometry.dscores));
    dscores->Clear(block.size());
  }
  HWY_ALIGN Tile weights;
  HWY_ALIGN Tile gradients;
  HWY_ALIGN Tile dropout;
  HWY_ALIGN Tile slopes;
  bool started = false;
  const auto find_scores = [&](int64_t key, int64_t keys) {
    block.Pair(k.From(key), keys, q_transposed, weights);
    if (caps) block.Cap(keys, weights, &slopes);
  };
  // From the gradients of the final scores, times the scale unless a bias needs them.
  const float early_scale = dscores ? 1 : geometry.scale;
  const auto pass_on = [&](int64_t key, int64_t keys) {
    for (int64_t query = 0; dscores && query < block.size(); ++query) {
      for (int64_t i = 0; i < keys; ++i) {
        float& gradient = gradients[i * kQueryBlock + query];
        (*dscores)[query][key + i] += gradient;
        gradient *= geometry.scale;
      }
    }
    if (caps) MultiplyTiles(keys, slopes, gradients);
    block.SumOverQueries(gradients, keys, q, dk.From(key));
    block.SumOverKeys(gradients, keys, k.From(key), dq, started);
    started = true;
  };
  block.ForEachTile([&](int64_t key, int64_t keys) {
    find_scores(key, keys);
    block.Mask(key, keys, weights);
    block.Pair(v.From(key), keys, dy_transposed, gradients);
    if (drops) {
      block.DrawDropout(launch, key, keys, dropout);
      MultiplyTiles(keys, dropout, gradients);
    }
    SoftmaxGradient(keys, log_sum_exp, mean_gradient, early_scale, weights, gradients);
    if (drops) MultiplyTiles(keys, dropout, weights);
    block.SumOverQueries(weights, keys, dy, dv.From(key));
    pass_on(key, keys);
  });

  if (const Blindness blind(geometry, block, launch.Input<float>(5) + block.query_row());
      blind.any) {
    block.ForEveryTile([&](int64_t key, int64_t keys) {
      if (caps) find_scores(key, keys);
      blind.Fill(weights);
      block.SumOverQueries(weights, keys, dy, dv.From(key));
      if (!geometry.blind_gradient) return;
      block.Pair(v.From(key), keys, dy_transposed, gradients);
      for (int64_t i = 0; i < keys * kQueryBlock; ++i)
        gradients[i] = weights[i] * (gradients[i] - mean_gradient[i % kQueryBlock]) * early_scale;
      pass_on(key, keys);
    });
  }
  if (!started) dq.Clear(block.size());
}

// Calls visit(task, scratch) for each task, with a thread's own part of the workspace.
template <typename Visit>
void ParallelForEachTask(const Launch& launch, int64_t tasks, int64_t cost, Visit visit) {
  const auto room = static_cast<int>(launch.workspace.size() / kThreadWorkspaceBytes);
  const int parts = std::min(PartsFor(tasks, cost), room);
  RunParts(parts, [&](int part) {
    auto* scratch = reinterpret_cast<float*>(&launch.workspace[part * kThreadWorkspaceBytes]);
    for (int64_t task = tasks * part / parts; task < tasks * (part + 1) / parts; ++task) {
      visit(task, scratch);
    }
  });
}

void RunForward(const TiledAttention& geometry, const Launch& launch) {
  constexpr int64_t kFewQueries = 4;
  const bool is_plain = geometry.dropout.threshold == 0 && geometry.soft_cap == 0 &&
                        !geometry.bias && !geometry.sinks && !geometry.blind_mean;
  const bool alone = geometry.queries <= kFewQueries && is_plain;
  const int64_t size = alone ? 1 : kQueryBlock;
  const int64_t blocks = DivideRoundingUp(geometry.queries, size);
  const auto run_block = [&](int64_t task, float* scratch) {
    const QueryBlock block(geometry, launch, task / blocks, task % blocks * size, size);
    if (alone) {
      ForwardAlone(geometry, launch, block);
    } else {
      Forward(geometry, launch, block, scratch);
    }
  };
  ParallelForEachTask(launch, geometry.batch * geometry.heads * blocks,
                      (alone ? 32 : 8 * kQueryBlock) * geometry.keys, run_block);
}

// One thread takes all the heads of a group, since they add to the same dk and dv.
void RunBackward(const TiledAttention& geometry, const Launch& launch) {
  const int64_t heads = geometry.heads_per_group;
  void* dk = launch.outputs[geometry.GradientOutput(1)];
  void* dv = launch.outputs[geometry.GradientOutput(2)];
  const auto run_group = [&](int64_t group, float* scratch) {
    Rows(dk, geometry.k_rows, group, 0, geometry.width).Clear(geometry.keys);
    Rows(dv, geometry.v_rows, group, 0, geometry.value_width).Clear(geometry.keys);
    for (int64_t head = group * heads; head < (group + 1) * heads; ++head) {
      for (int64_t query = 0; query < geometry.queries; query += kQueryBlock) {
        Backward(geometry, launch, QueryBlock(geometry, launch, head, query), scratch);
      }
    }
  };
  ParallelForEachTask(launch, geometry.batch * geometry.groups,
                      16 * heads * geometry.queries * geometry.keys, run_group);
}

template <void (*kRun)(const TiledAttention&, const Launch&)>
KernelOrError NewAttention(bool multiplies_bf16, const KernelSpec& spec) {
  constexpr int64_t kMaxWidths = kThreadWorkspaceBytes / (kQueryBlock * sizeof(float));
  const TiledAttention geometry = {PlanAttention(spec),
                                   multiplies_bf16 && spec.op.As<ops::Attention>().mode.bf16};
  if (geometry.width + geometry.value_width > kMaxWidths) {
    return Refusal("on a CPU the widths of q and v may add up to at most ", kMaxWidths);
  }
  return KernelFromBody([geometry](const Launch& launch) { kRun(geometry, launch); });
}

void AddKernels(KernelTable& table, bool multiplies_bf16) {
  AddAttentionKinds(table, kFloats, std::bind_front(NewAttention<RunForward>, multiplies_bf16),
                    std::bind_front(NewAttention<RunBackward>, multiplies_bf16));
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddAttentionKernels(KernelTable& table, bool multiplies_bf16) {
  HWY_DYNAMIC_DISPATCH(AddKernels)(table, multiplies_bf16);
}
}  // namespace troupe
#endif
