#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "runtime/cpu/kernel_body.h"
#include "runtime/kernels/attention_geometry.h"

namespace troupe {

// What the key mask and the segment ids hide from some neighbouring queries of one sample.
class KeyFilter {
 public:
  KeyFilter(const AttentionGeometry& geometry, const Launch& launch, int64_t sample,
            int64_t first_query, int64_t queries)
      : dtype_(geometry.segment_dtype),
        row_(sample * geometry.keys),
        first_query_(geometry.first_query + first_query) {
    mask_ = launch.Input<bool>(geometry.key_mask);
    segments_ = launch.Input<void>(geometry.segment_ids);
    for (int64_t query = 0; query < queries; ++query) {
      lowest_ = std::min(lowest_, QuerySegment(query));
      highest_ = std::max(highest_, QuerySegment(query));
    }
  }

  bool hides_nothing() const { return mask_ == nullptr && segments_ == nullptr; }
  // Whether the queries lie in one segment, so that `MaySee` is the whole answer.
  bool uniform() const { return lowest_ == highest_; }

  int64_t KeySegment(int64_t key) const {
    return segments_ == nullptr ? 0 : IntegerAt(segments_, dtype_, row_ + key);
  }
  // `query` counts from the first of these queries.
  int64_t QuerySegment(int64_t query) const { return KeySegment(first_query_ + query); }

  // If not, none of the queries sees the key.
  bool MaySee(int64_t key) const {
    if (mask_ != nullptr && !mask_[row_ + key]) return false;
    const int64_t segment = KeySegment(key);
    return segment >= lowest_ && segment <= highest_;
  }

  // Calls visit(first key, keys) for runs of at most `limit` keys in [begin, end). They cover the
  // keys that may be seen, and begin and end with such keys.
  template <typename Visit>
  [[gnu::always_inline]] void ForEachRun(int64_t begin, int64_t end, int64_t limit,
                                         Visit visit) const {
    for (int64_t key = begin; key < end;) {
      if (!MaySee(key)) {
        ++key;
        continue;
      }
      int64_t keys = std::min(limit, end - key);
      while (!MaySee(key + keys - 1)) --keys;
      visit(key, keys);
      key += keys;
    }
  }

 private:
  const bool* mask_ = nullptr;
  const void* segments_ = nullptr;
  DType dtype_;
  int64_t row_;
  int64_t first_query_;
  int64_t lowest_ = std::numeric_limits<int64_t>::max();
  int64_t highest_ = std::numeric_limits<int64_t>::lowest();
};

}  // namespace troupe
