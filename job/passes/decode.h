#pragma once

#include <cstdint>

#include "base/status.h"
#include "job/graph/graph.h"

namespace troupe {

struct Sampling {
  double temperature = 1;  // 0 takes the likeliest token.
  int64_t top_k = 0;       // 0: all.
  int64_t vocabulary = 0;  // Later classes are padding, and are never drawn. 0: there is none.
  uint64_t seed = 0;
};

// The inputs of a decoding step, all I64. Its one output is `kTokens` with the new tokens filled
// in.
enum DecoderInput : uint8_t {
  kTokens,        // [1, context + 1], of which the prompt is the start.
  kPromptLength,  // [1].
  kLength,        // [1]: of the prompt and the new tokens together.
};

// Turns the forward graph of a causal language model, imported with a batch of one, into a loop
// that takes one position an iteration and keeps each attention's keys and values. The ops'
// sharding rules say which of them work on a position at a time, as they do for micro-batches.
absl::Status MakeDecoder(Graph& graph, const Sampling& sampling);

}  // namespace troupe
