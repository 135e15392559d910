// Evaluates the loss of all held-out rows as one batch, a slice of rows at a time.
//
// Rows are split by the rules of micro-batches: a value is either split with the rows, the same for
// all slices, or a sum over them. A slice reports its terms of the sums, and the host adds those up
// and feeds the totals back as inputs. Nothing is trained here, so unlike micro-batches the slices
// can run again: if a row's value needs a total, as in `x - mean(x)`, it waits for a later sweep
// over the data. After the last sweep one more step computes the metrics from the totals.
#pragma once

#include <cstdint>
#include <vector>

#include "base/status.h"
#include "job/graph/graph.h"
#include "job/passes/time_split.h"

namespace troupe {

class HeldOutSplit {
 public:
  struct Sum {
    ValueId value = kNoValue;
    TensorType type;
    int sweep = 0;  // That computes it.
  };

  // `whole` is the forward graph for all `rows` rows. Refuses an op that mixes them.
  static absl::StatusOr<HeldOutSplit> Of(const Graph& whole, int64_t rows);

  const std::vector<Sum>& sums() const { return sums_; }
  int sweeps() const { return sweeps_; }

  // Turns a copy of the whole graph into that of `rows` rows in one sweep. Its metrics are then the
  // elements of that sweep's sums, and total number k is input number `first_input + k`. With
  // `sweep` at sweeps(), the graph keeps its own metrics.
  absl::Status Slice(Graph& graph, int sweep, int64_t rows, int first_input) const;

 private:
  explicit HeldOutSplit(int64_t rows) : rows_(rows) {}

  TimeSplitter SplitterFor(int64_t span) const;
  // The signature is empty for a node that reads no rows.
  absl::StatusOr<TimeSplitter::SplitLoop> Classify(const Graph& whole, const Node& node,
                                                   int64_t span) const;

  int64_t rows_;
  Sbps times_;  // By value. A sum counts as B, since only its total is ever read.
  std::vector<Sum> sums_;
  int sweeps_ = 0;
};

}  // namespace troupe
