// Kinds that read or write at positions known only at run time. An index is I32 or I64. One out of
// range is a fault, and is clamped.
#pragma once

#include <cstdint>
#include <optional>

#include "job/kinds/op.h"

namespace troupe::ops {

struct DynamicSlice {
  int64_t axis = 0;
  int64_t size = 0;  // Of the part.
};
// x, start -> part, of any dtype. `start` is one element.
inline constexpr Kind<DynamicSlice> kDynamicSlice("dynamic_slice");
// x, part, start -> y: x with the part written at `start`. y may be x itself.
inline constexpr Kind<DynamicSlice> kDynamicUpdate("dynamic_update");

struct Gather {
  int64_t axis = 0;
  int64_t size = 0;  // Of x.
};
// x, indices -> y, of any dtype, as `torch.gather`. All three agree on the other axes.
inline constexpr Kind<Gather> kGather("gather");
// dy, indices -> dx. It sums in the order of the indices, and also takes I32 and I64.
inline constexpr Kind<Gather> kGatherBackward("gather_backward");
// The same for any dtype, but the last of the elements that have one index is kept.
inline constexpr Kind<Gather> kScatter("scatter");

struct Embedding {
  int64_t rows = 0;                      // Of the logical table.
  std::optional<int64_t> padding_index;  // This row gets no gradient.
  // Fusion gives the gradient one of these. They are as in a matmul.
  OptionalInput addend;
  bool accumulates = false;
};
// table, ids -> y, with zeros for ids in other shards of the table. An id outside the logical table
// is a fault, and is not clamped.
inline constexpr Kind<Embedding> kEmbedding("embedding");
// dy, ids, [addend] -> dtable. It skips the ids outside dtable's shard.
inline constexpr Kind<Embedding> kEmbeddingBackward("embedding_backward");

}  // namespace troupe::ops
