// How ops split along time, for the micro-batch pass and for the blocks of loops.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "job/graph/graph.h"
#include "job/ops/builder.h"

namespace troupe {

// The time SBP of a node's inputs, then of its outputs.
using TimeSignature = Sbps;

class TimeSplitter {
 public:
  // The batch is cut into `count` equal parts, and a node takes `span` of them at once. `purpose`
  // is for refusals, as in "run in 4 micro-batches".
  TimeSplitter(int64_t count, int64_t span, std::string purpose)
      : count_(count), span_(span), purpose_(std::move(purpose)) {}

  // A micro-batch cannot see the others, so inputs that are not B must be taken just as they are.
  // `output`, if split, is what the first output must be.
  std::optional<TimeSignature> Match(const Graph& graph, const Node& node, const Sbps& current,
                                     const Sbp& output = {}) const;

  // The signature of a loop node, and the loop that runs one micro-batch of it.
  struct SplitLoop {
    TimeSignature signature;
    std::shared_ptr<const Loop> loop;
  };
  absl::StatusOr<SplitLoop> Split(const Graph& graph, const Node& node, Sbps current) const;

  // One micro-batch's rows, or its term, of a value that is B.
  ValueId Adapt(Builder& builder, ValueId value, const Sbp& needed) const;
  // Gives a value the shape of one micro-batch's share.
  void Shrink(Value& value, const Sbp& time) const;
  // Tells a random op where its micro-batch lies.
  void Locate(Node& node, const Sbp& output) const;

  absl::Status Refuse(const Graph& graph, const Node& node, std::string_view why) const;

 private:
  absl::StatusOr<Sbps> SplitBlock(Graph& block, const Sbps& inputs, int states) const;

  int64_t count_;
  int64_t span_;
  std::string purpose_;
};

}  // namespace troupe
