#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/dtype.h"
#include "base/status.h"
#include "base/stream.h"

namespace troupe {

// Moves bytes between the ranks of a run. Nothing is matched by tag or arrival: all ranks make
// their calls in one agreed order, one call at a time. A call's work is queued on `stream`, and
// may block the caller until the peers make theirs. Any count may be zero.
class Transport {
 public:
  // Distinct ranks, in the order of their shards, which need not be ascending.
  using Group = std::vector<int>;
  using GroupId = int;

  struct Message {
    int peer = 0;  // Never this rank.
    void* data = nullptr;
    int64_t bytes = 0;
  };

  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Sets up all that a plan uses, so that no step does: the groups that this rank is in, in any
  // order, and the peers of its exchanges. Every rank calls it, and may again for another plan.
  virtual absl::StatusOr<std::vector<GroupId>> Connect(std::span<const Group> groups,
                                                       std::span<const int> peers) = 0;
  // The same for groups whose calls go on another stream, and must not hold up the others there.
  virtual absl::StatusOr<std::vector<GroupId>> ConnectBackground(std::span<const Group> groups) {
    return Connect(groups, {});
  }

  // Every member gets the same bits. `output` may be `input`.
  virtual absl::Status AllReduce(GroupId group, const void* input, void* output, int64_t count,
                                 DType dtype, Stream& stream) = 0;
  // `input` holds a piece for each member, of counts[i] elements. Member i gets the sum of the
  // pieces numbered i.
  virtual absl::Status ReduceScatter(GroupId group, const void* input, void* output,
                                     std::span<const int64_t> counts, DType dtype,
                                     Stream& stream) = 0;
  // Member i gives counts[i] elements, and every member gets all of them, in order. `input` may be
  // this member's own place in `output`.
  virtual absl::Status AllGather(GroupId group, const void* input, void* output,
                                 std::span<const int64_t> counts, DType dtype, Stream& stream) = 0;
  // Sends and receives that make progress together, at most one each way for a peer.
  virtual absl::Status Exchange(std::span<const Message> sends, std::span<const Message> receives,
                                Stream& stream) = 0;

  // Tells the other ranks that this one has failed and will make no more calls, so that none waits
  // for it. Callable from any thread. Blocked and later calls return kAborted where the library
  // allows that; under MPI the whole run ends here, with `reason` on standard error and status 1.
  virtual void Abort(const absl::Status& reason) = 0;
};

}  // namespace troupe
