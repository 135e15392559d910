#include <algorithm>
#include <cmath>

#include "runtime/cuda/attention_stager.h"
#include "runtime/cuda/dropout.cuh"
#include "runtime/cuda/ids.cuh"
#include "runtime/cuda/packet.cuh"

namespace troupe::cuda {
namespace {

static_assert(kStagedKeys == kPacket);

// The bias of a key that is hidden. Minus infinity would make a row of them NaN. It is a power of
// two so that it scales exactly, and the difference between two of them is exactly 0.
constexpr float kHidden = -0x1p100F;
// A finite bias stops here, so that a log-sum-exp far below shows a query that sees no key.
constexpr float kLowestBias = -0x1p90F;

// Calls visit(row, first key, lanes) for each packet of so many padded rows.
template <typename Visit>
__device__ __forceinline__ void ForEachStagedPacket(const StagedSlice& in, int64_t rows,
                                                    Visit visit) {
  ForEachPacket(rows * in.padded_keys(), [&](const Lanes& lanes) {
    const int64_t row = lanes.first / in.padded_keys();
    visit(row, lanes.first - row * in.padded_keys(), lanes);
  });
}

// cuDNN skips the keys after a sample's last.
__device__ void WriteLengths(const StagedSlice& in) {
  ForEachBlock(in.samples, [&](int64_t sample) {
    const int64_t first = (in.first_head / in.heads + sample) * in.keys;
    int64_t length = in.kept_keys == nullptr ? in.keys : 1;
    for (int64_t key = ThreadIndex(); in.kept_keys != nullptr && key < in.keys;
         key += kBlockThreads) {
      if (in.kept_keys[first + key]) length = key + 1;
    }
    length = CombineThreads<Larger>(length, kBlockThreads - 1);
    if (ThreadIndex() != 0) return;
    in.query_lengths[sample] = static_cast<int32_t>(in.queries);
    in.key_lengths[sample] = static_cast<int32_t>(length);
  });
}

__device__ void WriteBias(const StagedSlice& in) {
  const Ids segments = {in.segments, in.segment_dtype};
  ForEachStagedPacket(
      in, in.staged_bias_rows(), [&](int64_t row, int64_t first_key, const Lanes& lanes) {
        const int64_t query = row % in.bias_queries();
        const int64_t matrix = row / in.bias_queries();
        const int64_t head =
            in.first_head + matrix / in.bias_heads() * in.sample_heads + matrix % in.bias_heads();
        const int64_t sample = head / in.heads * in.keys;
        const int64_t segment =
            in.segments != nullptr ? segments[sample + in.first_query + query] : 0;
        const int64_t first_seen = in.staging.bias_has_window ? in.FirstKey(query) : 0;
        const int64_t own = in.own_bias != nullptr ? in.BiasAt(head, query, 0) : 0;
        Packet bias;
        ForEachLane([&](int i) {
          const int64_t key = first_key + i;
          const bool seen = key >= first_seen && key < in.keys &&
                            (in.kept_keys == nullptr || in.kept_keys[sample + key]) &&
                            (in.segments == nullptr || segments[sample + key] == segment);
          const float value =
              seen && in.own_bias != nullptr ? in.own_bias[own + key * in.bias_key_stride] : 0;
          bias.at[i] = !seen || value == -INFINITY ? kHidden
                       : value < kLowestBias       ? kLowestBias
                                                   : value;
        });
        lanes.Store(bias, in.staged_bias);
      });
}

__device__ void WriteDropoutMask(const StagedSlice& in) {
  ForEachStagedPacket(in, in.rows(), [&](int64_t row, int64_t first_key, const Lanes& lanes) {
    const int64_t query = row % in.queries;
    unsigned kept = 0;
    if (first_key + kPacket > in.FirstKey(query) && first_key < in.EndOfKeys(query)) {
      const int64_t first =
          in.DropoutRow(in.first_head + row / in.queries, query, in.counters->micro_batch) +
          first_key;
      kept = KeptBits(in.dropout, first, in.counters->step) |
             KeptBits(in.dropout, first + kWordsPerDraw, in.counters->step) << kWordsPerDraw;
    }
    Packet mask;
    ForEachLane([&](int i) { mask.at[i] = (kept >> i & 1) != 0 ? 1 : 0; });
    lanes.Store(mask, in.dropout_mask);
  });
}

__global__ void Stage(const __grid_constant__ StagedSlice in) {
  if (in.key_lengths != nullptr) WriteLengths(in);
  if (in.staged_bias) WriteBias(in);
  if (in.dropout_mask) WriteDropoutMask(in);
  if (!in.backward) return;
  // A query that sees no key then has no weights.
  ForEachElement(in.rows(), [&](int64_t row) {
    const float log_sum_exp = in.log_sum_exp[in.first_head * in.queries + row];
    in.staged_log_sum_exp[row] = log_sum_exp == -INFINITY ? -kHidden : log_sum_exp;
  });
}

// The end of the keys that cuDNN visits for a query. `head` counts from the slice's first.
__device__ int64_t EndOfVisited(const StagedSlice& in, int64_t head, int64_t query) {
  const int64_t length =
      in.key_lengths != nullptr ? in.key_lengths[head / in.sample_heads] : in.keys;
  return std::min(in.EndOfKeys(query), length);
}

// A factor of 0 does not read the row.
__device__ void ScaleRow(FloatPointer row, int64_t width, float factor) {
  for (int64_t first = 0; first < width; first += kPacket) {
    const Lanes lanes = {first, kPacket};
    Packet values = factor == 0 ? Packet() : lanes.Load(row);
    ForEachLane([&](int i) { values.at[i] *= factor; });
    lanes.Store(values, row);
  }
}

__device__ void FinishForward(const StagedSlice& in) {
  ForEachElement(in.rows(), [&](int64_t row) {
    const int64_t query = row % in.queries;
    const int64_t head = in.first_head + row / in.queries;
    const float seen = in.staged_log_sum_exp[row];
    const bool blind =
        seen <= kHidden / 2 || in.FirstKey(query) >= EndOfVisited(in, row / in.queries, query);
    const float sink = in.sink_scores != nullptr ? in.sink_scores[head % in.heads] : -INFINITY;
    float total = blind ? sink : seen;
    if (!blind && sink != -INFINITY) total = fmaxf(seen, sink) + log1pf(expf(-fabsf(seen - sink)));
    in.log_sum_exp[head * in.queries + query] = total;
    if (blind || sink != -INFINITY)
      ScaleRow(in.y + in.y_rows.At(head, query), in.value_width, blind ? 0 : expf(seen - total));
  });
}

// cuDNN leaves the gradients of what it skips as they were.
__device__ void FinishBackward(const StagedSlice& in) {
  ForEachElement(in.samples * in.sample_heads / in.heads_per_group * in.keys, [&](int64_t row) {
    const int64_t key = row % in.keys;
    const int64_t head = row / in.keys * in.heads_per_group;
    if (key < EndOfVisited(in, head, in.queries - 1)) return;
    const int64_t group = (in.first_head + head) / in.heads_per_group;
    ScaleRow(in.dk + in.k_rows.At(group, key), in.width, 0);
    ScaleRow(in.dv + in.v_rows.At(group, key), in.value_width, 0);
  });
  if (in.score_gradients == nullptr) return;
  ForEachStagedPacket(in, in.rows(), [&](int64_t row, int64_t first_key, const Lanes& /*lanes*/) {
    const int64_t query = row % in.queries;
    const int64_t end = EndOfVisited(in, row / in.queries, query);
    const Lanes keys = PacketOf(first_key / kPacket, in.keys);
    Packet values = keys.Load(in.staged_score_gradients + row * in.keys);
    ForEachLane([&](int i) {
      if (first_key + i < in.FirstKey(query) || first_key + i >= end) values.at[i] = 0;
    });
    keys.Store(values, {in.score_gradients + (in.first_head * in.queries + row) * in.keys});
  });
}

__global__ void Finish(const __grid_constant__ StagedSlice in) {
  if (in.backward) {
    FinishBackward(in);
  } else {
    FinishForward(in);
  }
}

}  // namespace

AttentionStager::AttentionStager() : before_(Stage), after_(Finish) {}

// Each loop of these kernels strides over the grid, which is sized for the longest.

absl::Status AttentionStager::Before(Stream& stream, const StagedSlice& slice) const {
  const int64_t rows = slice.dropout_mask ? slice.rows() : slice.staged_bias_rows();
  return before_.Start(stream,
                       std::max({slice.samples, BlocksForElements(slice.rows()),
                                 BlocksForPackets(rows * slice.padded_keys())}),
                       slice);
}

absl::Status AttentionStager::After(Stream& stream, const StagedSlice& slice) const {
  const int64_t scores = slice.score_gradients != nullptr ? slice.rows() * slice.padded_keys() : 0;
  const int64_t rows =
      slice.samples * slice.sample_heads * (slice.backward ? slice.keys : slice.queries);
  return after_.Start(stream, std::max(BlocksForElements(rows), BlocksForPackets(scores)), slice);
}

}  // namespace troupe::cuda
