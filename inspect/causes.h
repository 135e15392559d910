// Follows waits backwards, through registers and collectives, to the work that they were for.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "inspect/links.h"
#include "inspect/timeline.h"

namespace troupe::inspect {

// An interval on a chain of causes. Ranks are positions in the timeline.
struct Leg {
  enum class Kind : uint8_t {
    kCompute,
    kCommunication,  // Transfers from when the last peer has arrived, and their packing.
    kData,
  };
  int rank = 0;
  int firing = 0;
  Kind kind = Kind::kCompute;
  double start = 0;
  double end = 0;
};

class Causes {
 public:
  explicit Causes(const Timeline& timeline);

  const Links& links(int rank) const { return links_[rank]; }

  // When the last peer for which a collective waited came to it, or else its own start.
  double TransferStart(int rank, int op) const;

  // Explains why a firing had got no further at time `end`. Visits legs that cover the time back to
  // `start` exactly once, the latest first.
  void Follow(int rank, int firing, double start, double end,
              const std::function<void(const Leg&)>& visit) const;

 private:
  struct OpAddress {
    int rank = kNone;
    int op = kNone;
  };

  void MatchCollectives();
  int Predecessor(int rank, int firing) const;

  const Timeline& timeline_;
  std::vector<Links> links_;
  // By rank and op: the same collective on the peer that kept it waiting longest.
  std::vector<std::vector<OpAddress>> late_peers_;
};

}  // namespace troupe::inspect
