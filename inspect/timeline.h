// What a trace holds: each rank's actors and registers, and when they fired.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace troupe::inspect {

inline constexpr int kNone = -1;

// The streams, numbered as in a Plan.
inline constexpr int kCompute = 0;
inline constexpr int kCommunication = 1;
inline constexpr int kBackground = 4;
inline constexpr std::array<std::string_view, 5> kStreamNames = {"compute", "communication",
                                                                 "loader", "upload", "background"};

struct Op {
  std::string name;
  std::string kind;
  double flops = 0;
  int64_t bytes = 0;  // Of its operands, or of a collective's whole buffer.
  bool in_loop = false;

  // The rest is for collectives.
  std::string id;          // The same on every rank that takes part.
  std::vector<int> peers;  // Ascending.
  std::string cause;
  std::vector<std::string> gradients;
  // Only a run knows these two, to draw arrows with; a file does not keep them.
  bool is_exchange = false;  // Point to point, and not among a whole group.
  std::vector<int> receivers;

  bool is_collective() const { return !id.empty(); }
};

struct Actor {
  std::string name;
  int stream = kCompute;
  std::string role;
  bool per_micro_batch = false;
  std::vector<int> inputs;  // Registers.
  std::vector<int> outputs;
  std::vector<Op> ops;

  bool communicates() const { return stream == kCommunication || stream == kBackground; }
  bool loads() const { return stream != kCompute && !communicates(); }
};

struct Register {
  std::string name;
  int slots = 1;
  bool per_micro_batch = false;
  bool holds_data = true;  // Otherwise it only orders two actors.
};

// A firing, or one op in a firing. Times are microseconds on rank 0's clock.
struct Span {
  int actor = 0;
  int op = kNone;
  int64_t step = 1;  // From 1.
  int64_t micro_batch = 0;
  double start = 0;
  double end = 0;
  bool unfinished = false;  // It was still running at `end`, when the trace was written.

  double duration() const { return end - start; }
};

struct RankTimeline {
  int64_t run = 0;  // When it started, in nanoseconds since 1970.
  int rank = 0;
  int ranks = 1;  // Of the run. A failed run's ranks write a file each.
  int stage = 0;
  int64_t micro_batches = 1;
  std::string device;
  // Of a pipeline, as its plan has them. A trace without them is of 1F1B with one chunk on a stage.
  std::string schedule;
  int chunks = 1;
  double planned_bubble = 0;
  bool failed = false;     // These are only the last firings of a run that stalled or failed.
  std::string failure;     // The reason, if this rank knew it.
  bool queued = false;     // The times are when work was queued for a GPU, not when it ran.
  double clock_error = 0;  // The most by which times may be off rank 0's clock.
  // For each stream, the first stream that the same thread serves.
  std::vector<int> threads = {0, 1, 2, 3, 4};
  std::vector<Actor> actors;
  std::vector<Register> registers;

  // Both in the order in which they started.
  std::vector<Span> firings;
  std::vector<Span> ops;

  const Actor& ActorOf(const Span& span) const { return actors[span.actor]; }
  const Op& OpOf(const Span& span) const { return actors[span.actor].ops[span.op]; }
  int64_t FiringsInAStep(const Actor& actor) const {
    return actor.per_micro_batch ? micro_batches : 1;
  }
};

// In the order of their ranks.
using Timeline = std::vector<RankTimeline>;

}  // namespace troupe::inspect
