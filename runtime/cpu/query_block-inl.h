// Attention's tiles of scores. A tile is held transposed, as [keys, queries]. A vector then spans
// queries, so the softmax needs no sums across lanes, and k and v are read in place.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "runtime/cpu/key_filter.h"
#include "runtime/kernels/attention_geometry.h"

// Highway includes this file once for each instruction set, and flips the guard in between.
#if defined(TROUPE_RUNTIME_CPU_QUERY_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TROUPE_RUNTIME_CPU_QUERY_BLOCK_INL_H
#undef TROUPE_RUNTIME_CPU_QUERY_BLOCK_INL_H
#else
#define TROUPE_RUNTIME_CPU_QUERY_BLOCK_INL_H
#endif

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"
#include "runtime/cpu/dropout-inl.h"
#include "runtime/cpu/small_matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {

inline constexpr int64_t kQueryBlock = 32;
inline constexpr int64_t kKeyBlock = 64;

struct TiledAttention : AttentionGeometry {
  bool rounds = false;  // The products' factors, to BF16.
};

using Tile = std::array<float, kKeyBlock * kQueryBlock>;
using PerQuery = std::array<float, kQueryBlock>;

// Rows of `width` floats that lie `stride` apart.
struct Rows {
  float* data;
  int64_t width;
  int64_t stride;

  Rows(void* operand, const HeadRows& layout, int64_t head, int64_t first_row, int64_t row_width)
      : data(static_cast<float*>(operand) + layout.At(head, first_row)),
        width(row_width),
        stride(layout.row_stride) {}
  Rows(float* dense, int64_t row_width) : data(dense), width(row_width), stride(row_width) {}

  float* operator[](int64_t row) const { return data + row * stride; }
  Rows From(int64_t row) const {
    Rows rest = *this;
    rest.data += row * stride;
    return rest;
  }
  void Clear(int64_t count) const {
    for (int64_t row = 0; row < count; ++row) std::fill_n((*this)[row], width, 0.0F);
  }
};

// Up to kQueryBlock queries of one head, and the operations on their tiles.
class QueryBlock {
 public:
  // `head` counts through batch and heads.
  QueryBlock(const TiledAttention& geometry, const Launch& launch, int64_t head, int64_t first,
             int64_t limit = kQueryBlock)
      : geometry_(geometry),
        head_(head),
        first_(first),
        size_(std::min(limit, geometry.queries - first)),
        filter_(geometry, launch, head / geometry.heads, first, size_),
        bias_(launch.Input<float>(geometry.bias)) {}

  int64_t size() const { return size_; }
  // Its first row in log-sum-exp.
  int64_t query_row() const { return head_ * geometry_.queries + first_; }
  // Its rows of an operand that is laid out as q or y, and its group's of one laid out as k or v.
  Rows AsQueries(void* operand) const {
    return {operand, geometry_.q_rows, head_, first_, geometry_.width};
  }
  Rows AsResults(void* operand) const {
    return {operand, geometry_.y_rows, head_, first_, geometry_.value_width};
  }
  Rows AsKeys(void* operand) const {
    return {operand, geometry_.k_rows, head_ / geometry_.heads_per_group, 0, geometry_.width};
  }
  Rows AsValues(void* operand) const {
    return {operand, geometry_.v_rows, head_ / geometry_.heads_per_group, 0, geometry_.value_width};
  }
  const KeyFilter& filter() const { return filter_; }

  // Calls visit(first key, keys) for each tile in which some query may see some key.
  template <typename Visit>
  HWY_INLINE void ForEachTile(Visit visit) const {
    filter_.ForEachRun(geometry_.FirstKey(first_), geometry_.EndOfKeys(first_ + size_ - 1),
                       kKeyBlock, visit);
  }
  template <typename Visit>
  HWY_INLINE void ForEveryTile(Visit visit) const {
    for (int64_t key = 0; key < geometry_.keys; key += kKeyBlock)
      visit(key, std::min(kKeyBlock, geometry_.keys - key));
  }

  // Writes factor * rows[size, width] as [width, kQueryBlock], padded with zeros.
  void Transpose(Rows rows, float factor, float* transposed) const {
    if (size_ < kQueryBlock) std::fill_n(transposed, rows.width * kQueryBlock, 0.0F);
    for (int64_t query = 0; query < size_; ++query) {
      const float* row = rows[query];
#pragma GCC unroll 8
      for (int64_t i = 0; i < rows.width; ++i)
        transposed[i * kQueryBlock + query] = factor * row[i];
    }
  }

  // tile[keys, queries] = rows[keys, width] transposed[width, queries].
  void Pair(Rows rows, int64_t keys, const float* transposed, Tile& tile) const {
    Run({keys, kQueryBlock, rows.width, rows.data, rows.stride, 1, transposed, kQueryBlock,
         tile.data(), kQueryBlock, false});
  }

  // result[queries, width] (+)= tile^T rows[keys, width].
  void SumOverKeys(const Tile& tile, int64_t keys, Rows rows, Rows result, bool accumulate) const {
    Run({size_, rows.width, keys, tile.data(), 1, kQueryBlock, rows.data, rows.stride, result.data,
         result.stride, accumulate});
  }

  // result[keys, width] += tile rows[queries, width].
  void SumOverQueries(const Tile& tile, int64_t keys, Rows rows, Rows result) const {
    Run({keys, rows.width, size_, tile.data(), kQueryBlock, 1, rows.data, rows.stride, result.data,
         result.stride, true});
  }

  // Applies the soft cap to scaled scores. `slopes`, unless null, gets its derivatives.
  void Cap(int64_t keys, Tile& scores, Tile* slopes) const {
    const Floats cap = Splat(geometry_.soft_cap);
    ForEachVector(0, keys * kQueryBlock, [&](auto lanes) {
      const Floats bent = hn::Tanh(FloatTag(), hn::Div(lanes.Load(scores.data()), cap));
      lanes.Store(hn::Mul(bent, cap), scores.data());
      if (slopes != nullptr) lanes.Store(hn::NegMulAdd(bent, bent, Splat(1.0F)), slopes->data());
    });
  }

  // Adds the bias, and sets the scores of keys that their query does not see to minus infinity.
  void Mask(int64_t first_key, int64_t keys, Tile& scores) const {
    for (int64_t query = 0; bias_ != nullptr && query < size_; ++query) {
      const float* row = bias_ + geometry_.BiasAt(head_, first_ + query, first_key);
      for (int64_t key = 0; key < keys; ++key)
        scores[key * kQueryBlock + query] += row[key * geometry_.bias_key_stride];
    }
    if (!filter_.hides_nothing()) Filter(first_key, keys, scores);
    const int64_t first_for_all = geometry_.FirstKey(first_ + size_ - 1);
    const int64_t end_for_all = geometry_.EndOfKeys(first_);
    for (int64_t key = first_key; key < first_key + keys; ++key) {
      if (key >= first_for_all && key < end_for_all) continue;
      // The block's queries that see the key.
      const int64_t own = key - geometry_.first_query - first_;
      const Floats lowest = Splat(static_cast<float>(own - geometry_.right));
      const Floats highest = Splat(static_cast<float>(own + geometry_.left));
      float* row = &scores[(key - first_key) * kQueryBlock];
      ForEachVector(0, kQueryBlock, [&](auto lanes) {
        const Floats query = hn::Iota(FloatTag(), lanes.first);
        const auto hidden = hn::Or(hn::Lt(query, lowest), hn::Gt(query, highest));
        lanes.Store(hn::IfThenElse(hidden, Splat(-kInfinity), lanes.Load(row)), row);
      });
    }
  }

  // The block's rows of a dense [batch, heads, queries, keys].
  Rows AsScores(float* operand) const {
    return {operand + query_row() * geometry_.keys, geometry_.keys};
  }
  // Its head's sink, or minus infinity.
  float Sink(const Launch& launch) const {
    return geometry_.sinks ? launch.Input<float>(geometry_.sinks)[head_ % geometry_.heads]
                           : -kInfinity;
  }

  void DrawDropout(const Launch& launch, int64_t first_key, int64_t keys, Tile& factors) const {
    std::array<float, kQueryBlock * kKeyBlock> rows;
    for (int64_t query = 0; query < size_; ++query) {
      const int64_t row = geometry_.DropoutRow(head_, first_ + query, launch.counters->micro_batch);
      DropoutFactors(geometry_.dropout, launch.counters->step, row + first_key, keys,
                     &rows[query * keys]);
    }
    Transpose({rows.data(), keys}, 1, factors.data());
  }

 private:
  void Run(const SmallMatmul& product) const {
    static_assert(std::max(kQueryBlock, kKeyBlock) <= kMostRoundedRows);
    geometry_.rounds ? MultiplyRounded(product) : Multiply(product);
  }

  void Filter(int64_t first_key, int64_t keys, Tile& scores) const {
    PerQuery outside = {};  // 1 for the queries that are not in `segment`.
    std::optional<int64_t> segment;
    for (int64_t key = first_key; key < first_key + keys; ++key) {
      float* row = &scores[(key - first_key) * kQueryBlock];
      if (!filter_.MaySee(key)) {
        std::fill_n(row, kQueryBlock, -kInfinity);
        continue;
      }
      if (filter_.uniform()) continue;
      if (segment != filter_.KeySegment(key)) {
        segment = filter_.KeySegment(key);
        for (int64_t query = 0; query < size_; ++query) {
          outside[query] = filter_.QuerySegment(query) == segment ? 0 : 1;
        }
      }
      ForEachVector(0, kQueryBlock, [&](auto lanes) {
        const auto hidden = hn::Gt(lanes.Load(outside.data()), Splat(0.0F));
        lanes.Store(hn::IfThenElse(hidden, Splat(-kInfinity), lanes.Load(row)), row);
      });
    }
  }

  const TiledAttention& geometry_;
  int64_t head_;
  int64_t first_;
  int64_t size_;
  KeyFilter filter_;
  const float* bias_;
};

}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
