#pragma once

#include <cstdint>

#include "runtime/device/kernel.h"
#include "runtime/device/random.h"
#include "runtime/kernels/dropout_mask.h"
#include "runtime/kernels/kernel_table.h"

namespace troupe {

// Where the rows of one of attention's tensors lie in its operand, in elements.
struct HeadRows {
  int64_t heads = 0;
  int64_t offset = 0;
  int64_t sample_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;

  // `head` counts through batch and heads.
  TROUPE_HOST_DEVICE int64_t At(int64_t head, int64_t row) const {
    return offset + head / heads * sample_stride + head % heads * head_stride + row * row_stride;
  }
};

// The sizes and settings of one shard of attention. Plain data, for GPU kernels too.
struct AttentionGeometry {
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t groups = 0;
  int64_t heads_per_group = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t width = 0;        // Of q and k.
  int64_t value_width = 0;  // Of v and y.
  int64_t first_query = 0;  // Where the shard starts among all queries.
  // Each also serves that tensor's gradient.
  HeadRows q_rows;
  HeadRows k_rows;
  HeadRows v_rows;
  HeadRows y_rows;
  bool packed = false;  // q, k and v are one operand, and so are their gradients.
  // Query i sees at most the keys from `i - left` to `i + right`. With no window, both reach past
  // every key.
  int64_t left = 0;
  int64_t right = 0;
  float scale = 1;
  float soft_cap = 0;  // 0: none.
  // Whether a query that sees no key gives the mean of the values, and whether its scores then
  // have a gradient.
  bool blind_mean = false;
  bool blind_gradient = false;
  ops::OptionalInput bias;
  HeadRows bias_rows;  // With strides of 0 where it is broadcast.
  int64_t bias_key_stride = 0;
  ops::OptionalInput sinks;
  ops::OptionalOutput dscores;
  DropoutMask dropout;  // Over the shard's [batch, heads, queries, keys].
  // Both are [batch, keys], so the shard's query i finds its segment at `first_query + i`.
  ops::OptionalInput key_mask;
  ops::OptionalInput segment_ids;
  DType segment_dtype = DType::kI32;

  // Which output is the gradient of q (0), k (1) or v (2).
  int GradientOutput(int tensor) const { return packed ? 0 : tensor; }

  // The shard's query `query` sees no key outside [FirstKey, EndOfKeys).
  TROUPE_HOST_DEVICE int64_t FirstKey(int64_t query) const {
    return first_query + query > left ? first_query + query - left : 0;
  }
  TROUPE_HOST_DEVICE int64_t EndOfKeys(int64_t query) const {
    return first_query + query + right < keys ? first_query + query + right + 1 : keys;
  }

  // Where a score's bias lies. `head` counts through batch and heads.
  TROUPE_HOST_DEVICE int64_t BiasAt(int64_t head, int64_t query, int64_t key) const {
    return bias_rows.At(head, query) + key * bias_key_stride;
  }

  // The logical index, for `dropout`, of a query's key 0. `head` counts through batch and heads.
  TROUPE_HOST_DEVICE int64_t DropoutRow(int64_t head, int64_t query, int64_t micro_batch) const {
    return dropout.LogicalIndex((head * queries + query) * keys, micro_batch);
  }
};

// For `attention` and `attention_backward`.
AttentionGeometry PlanAttention(const KernelSpec& spec);

// Adds both kinds, for q, k, v, y and their gradients of `dtypes`.
void AddAttentionKinds(KernelTable& table, DTypeSet dtypes, const KernelTable::Factory& forward,
                       const KernelTable::Factory& backward);

}  // namespace troupe
