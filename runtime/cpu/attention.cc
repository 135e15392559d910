// Attention a tile of scores at a time, with a running softmax (Dao et al., "FlashAttention",
// 2022).
//
// A tile is held transposed, as [keys, queries]. A vector then spans queries, so the softmax needs
// no sums across lanes, and k and v are read in place.

#include <algorithm>
#include <array>
#include <cmath>

#include "job/device_kind.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/attention_geometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/attention.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/dropout-inl.h"
#include "runtime/cpu/math-inl.h"
#include "runtime/cpu/small_matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

constexpr int64_t kQueryBlock = 32;
constexpr int64_t kKeyBlock = 64;
constexpr int64_t kThreadWorkspaceBytes = WorkspaceBytes(DeviceKind::kCpu, 1);

using Tile = std::array<float, kKeyBlock * kQueryBlock>;
using PerQuery = std::array<float, kQueryBlock>;

// Up to kQueryBlock queries of one head, and the operations on their tiles.
class QueryBlock {
 public:
  // `head` counts through batch and heads.
  QueryBlock(const AttentionGeometry& geometry, int64_t head, int64_t first)
      : geometry_(geometry),
        head_(head),
        first_(first),
        size_(std::min(kQueryBlock, geometry.queries - first)) {}

  int64_t size() const { return size_; }
  // Its first row in q, y and log-sum-exp, and its group's in k and v.
  int64_t query_row() const { return head_ * geometry_.queries + first_; }
  int64_t key_row() const { return head_ / geometry_.heads_per_group * geometry_.keys; }
  int64_t visible_keys() const { return geometry_.VisibleKeys(first_ + size_ - 1); }

  // Writes factor * rows[size, width] as [width, kQueryBlock], padded with zeros.
  void Transpose(const float* rows, int64_t width, float factor, float* transposed) const {
    if (size_ < kQueryBlock) std::fill_n(transposed, width * kQueryBlock, 0.0F);
    for (int64_t query = 0; query < size_; ++query) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < width; ++i) {
        transposed[i * kQueryBlock + query] = factor * rows[query * width + i];
      }
    }
  }

  // tile[keys, queries] = rows[keys, width] transposed[width, queries].
  static void Pair(const float* rows, int64_t keys, int64_t width, const float* transposed,
                   Tile& tile) {
    Multiply({keys, kQueryBlock, width, rows, width, 1, transposed, tile.data(), false});
  }

  // result[queries, width] (+)= tile^T rows[keys, width].
  void SumOverKeys(const Tile& tile, int64_t keys, const float* rows, int64_t width, float* result,
                   bool accumulate) const {
    Multiply({size_, width, keys, tile.data(), 1, kQueryBlock, rows, result, accumulate});
  }

  // result[keys, width] += tile rows[queries, width].
  void SumOverQueries(const Tile& tile, int64_t keys, const float* rows, int64_t width,
                      float* result) const {
    Multiply({keys, width, size_, tile.data(), kQueryBlock, 1, rows, result, true});
  }

  // Sets the scores of keys that come after their query to minus infinity.
  void Mask(int64_t first_key, int64_t keys, Tile& scores) const {
    const int64_t seen_by_all = geometry_.VisibleKeys(first_);
    for (int64_t key = std::max<int64_t>(seen_by_all - first_key, 0); key < keys; ++key) {
      const Floats blind = Splat(static_cast<float>(first_key + key - seen_by_all + 1));
      float* row = &scores[key * kQueryBlock];
      ForEachVector(0, kQueryBlock, [&](auto lanes) {
        const auto hidden = hn::Lt(hn::Iota(FloatTag(), lanes.first), blind);
        lanes.Store(hn::IfThenElse(hidden, Splat(-kInfinity), lanes.Load(row)), row);
      });
    }
  }

  void DrawDropout(const Launch& launch, int64_t first_key, int64_t keys, Tile& factors) const {
    std::array<float, kQueryBlock * kKeyBlock> rows;
    for (int64_t query = 0; query < size_; ++query) {
      const int64_t row = geometry_.DropoutRow(head_, first_ + query, launch.micro_batch);
      DropoutFactors(geometry_.dropout, launch.step, row + first_key, keys, &rows[query * keys]);
    }
    Transpose(rows.data(), keys, 1, factors.data());
  }

 private:
  const AttentionGeometry& geometry_;
  int64_t head_;
  int64_t first_;
  int64_t size_;
};

void MultiplyTiles(int64_t keys, const Tile& factors, Tile& tile) {
  ForEachVector(0, keys * kQueryBlock, [&](auto lanes) {
    lanes.Store(hn::Mul(lanes.Load(tile.data()), lanes.Load(factors.data())), tile.data());
  });
}

void ScaleRows(const PerQuery& factors, int64_t count, int64_t width, float* rows) {
  for (int64_t query = 0; query < count; ++query) {
    const Floats factor = Splat(factors[query]);
    float* row = rows + query * width;
    ForEachVector(0, width,
                  [&](auto lanes) { lanes.Store(hn::Mul(lanes.Load(row), factor), row); });
  }
}

// Each query's largest score so far, and its sum of exp(score - largest).
struct RunningSoftmax {
  PerQuery largest;
  PerQuery sum = {};

  RunningSoftmax() { largest.fill(hwy::LowestValue<float>()); }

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

void Forward(const AttentionGeometry& geometry, const Launch& launch, const QueryBlock& block,
             float* scratch) {
  const int64_t width = geometry.width;
  const int64_t value_width = geometry.value_width;
  const float* k = launch.Input<float>(1) + block.key_row() * width;
  const float* v = launch.Input<float>(2) + block.key_row() * value_width;
  float* y = launch.Output<float>(0) + block.query_row() * value_width;
  float* log_sum_exp = launch.Output<float>(1) + block.query_row();
  if (geometry.keys == 0) {
    std::fill_n(y, block.size() * value_width, 0.0F);
    std::fill_n(log_sum_exp, block.size(), -kInfinity);
    return;
  }
  float* q_transposed = scratch;
  block.Transpose(launch.Input<float>(0) + block.query_row() * width, width, geometry.scale,
                  q_transposed);

  RunningSoftmax softmax;
  HWY_ALIGN Tile weights;
  HWY_ALIGN Tile dropout;
  for (int64_t key = 0; key < block.visible_keys(); key += kKeyBlock) {
    const int64_t keys = std::min(kKeyBlock, block.visible_keys() - key);
    QueryBlock::Pair(k + key * width, keys, width, q_transposed, weights);
    block.Mask(key, keys, weights);
    const PerQuery corrections = softmax.Add(keys, weights);
    if (key > 0) ScaleRows(corrections, block.size(), value_width, y);
    if (geometry.dropout.threshold != 0) {
      block.DrawDropout(launch, key, keys, dropout);
      MultiplyTiles(keys, dropout, weights);
    }
    block.SumOverKeys(weights, keys, v + key * value_width, value_width, y, key > 0);
  }

  PerQuery normalizers;
  for (int64_t query = 0; query < block.size(); ++query) {
    normalizers[query] = 1 / softmax.sum[query];
    log_sum_exp[query] = softmax.largest[query] + std::log(softmax.sum[query]);
  }
  ScaleRows(normalizers, block.size(), value_width, y);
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
  const int64_t width = geometry.width;
  const int64_t value_width = geometry.value_width;
  const float* dy = launch.Input<float>(0) + block.query_row() * value_width;
  const float* q = launch.Input<float>(1) + block.query_row() * width;
  const float* k = launch.Input<float>(2) + block.key_row() * width;
  const float* v = launch.Input<float>(3) + block.key_row() * value_width;
  const float* y = launch.Input<float>(4) + block.query_row() * value_width;
  float* dq = launch.Output<float>(0) + block.query_row() * width;
  float* dk = launch.Output<float>(1) + block.key_row() * width;
  float* dv = launch.Output<float>(2) + block.key_row() * value_width;
  if (geometry.keys == 0) std::fill_n(dq, block.size() * width, 0.0F);
  float* q_transposed = scratch;
  float* dy_transposed = scratch + width * kQueryBlock;
  block.Transpose(q, width, geometry.scale, q_transposed);
  block.Transpose(dy, value_width, 1, dy_transposed);

  // Averaged under the probabilities, their gradient is dy . y, with or without dropout.
  PerQuery mean_gradient = {};
  PerQuery log_sum_exp = {};
  for (int64_t query = 0; query < block.size(); ++query) {
    const int64_t row = query * value_width;
    mean_gradient[query] = static_cast<float>(SumOver(0, value_width, [&](auto lanes) {
      return hn::Mul(lanes.Load(dy + row), lanes.Load(y + row));
    }));
    log_sum_exp[query] = launch.Input<float>(5)[block.query_row() + query];
  }

  const bool drops = geometry.dropout.threshold != 0;
  HWY_ALIGN Tile weights;
  HWY_ALIGN Tile gradients;
  HWY_ALIGN Tile dropout;
  for (int64_t key = 0; key < block.visible_keys(); key += kKeyBlock) {
    const int64_t keys = std::min(kKeyBlock, block.visible_keys() - key);
    QueryBlock::Pair(k + key * width, keys, width, q_transposed, weights);
    block.Mask(key, keys, weights);
    QueryBlock::Pair(v + key * value_width, keys, value_width, dy_transposed, gradients);
    if (drops) {
      block.DrawDropout(launch, key, keys, dropout);
      MultiplyTiles(keys, dropout, gradients);
    }
    SoftmaxGradient(keys, log_sum_exp, mean_gradient, geometry.scale, weights, gradients);
    if (drops) MultiplyTiles(keys, dropout, weights);
    block.SumOverQueries(weights, keys, dy, value_width, dv + key * value_width);
    block.SumOverQueries(gradients, keys, q, width, dk + key * width);
    block.SumOverKeys(gradients, keys, k + key * width, width, dq, key > 0);
  }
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

void RunForward(const AttentionGeometry& geometry, const Launch& launch) {
  const int64_t blocks = DivideRoundingUp(geometry.queries, kQueryBlock);
  ParallelForEachTask(launch, geometry.batch * geometry.heads * blocks,
                      8 * kQueryBlock * geometry.keys, [&](int64_t task, float* scratch) {
                        const QueryBlock block(geometry, task / blocks,
                                               task % blocks * kQueryBlock);
                        Forward(geometry, launch, block, scratch);
                      });
}

// One thread takes all the heads of a group, since they add to the same dk and dv.
void RunBackward(const AttentionGeometry& geometry, const Launch& launch) {
  const int64_t heads = geometry.heads_per_group;
  const int64_t key_count = geometry.keys * geometry.width;
  const int64_t value_count = geometry.keys * geometry.value_width;
  const auto run_group = [&](int64_t group, float* scratch) {
    std::fill_n(launch.Output<float>(1) + group * key_count, key_count, 0.0F);
    std::fill_n(launch.Output<float>(2) + group * value_count, value_count, 0.0F);
    for (int64_t head = group * heads; head < (group + 1) * heads; ++head) {
      for (int64_t query = 0; query < geometry.queries; query += kQueryBlock) {
        Backward(geometry, launch, QueryBlock(geometry, head, query), scratch);
      }
    }
  };
  ParallelForEachTask(launch, geometry.batch * geometry.groups,
                      16 * heads * geometry.queries * geometry.keys, run_group);
}

template <void (*kRun)(const AttentionGeometry&, const Launch&)>
KernelOrError NewAttention(const KernelSpec& spec) {
  constexpr int64_t kMaxWidths = kThreadWorkspaceBytes / (kQueryBlock * sizeof(float));
  const AttentionGeometry geometry = PlanAttention(spec);
  if (geometry.width + geometry.value_width > kMaxWidths) {
    return Refusal("on a CPU the widths of q and v may add up to at most ", kMaxWidths);
  }
  return KernelFromBody([geometry](const Launch& launch) { kRun(geometry, launch); });
}

void AddKernels(KernelTable& table) {
  table.Add("attention", NewAttention<RunForward>);
  table.Add("attention_backward", NewAttention<RunBackward>);
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddAttentionKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
